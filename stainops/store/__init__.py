"""The files of a dataset: its images, slide records, tables, ledger and lease."""
