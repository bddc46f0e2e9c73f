"""The commands that check or change a finished dataset: review, forget, verify and export."""
