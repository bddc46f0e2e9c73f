"""What a run writes and reads back: OME-Zarr images, slide records and tables."""
