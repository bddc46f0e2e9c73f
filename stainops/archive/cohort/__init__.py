"""What tables and file names say of each slide."""
