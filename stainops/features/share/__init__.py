"""`stainops share`: a feature set's bags, tables and splits, under the names that another tool looks for."""
