"""Each slide's centre, patient, label and other metadata, from cohort tables and file names."""
