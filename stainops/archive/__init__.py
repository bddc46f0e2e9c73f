"""Many slides: listing them, and giving each its centre, patient and label."""
