"""The reader for slides in TIFF files."""
