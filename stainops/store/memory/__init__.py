"""What people have told a dataset, and the facts and holds that follow from it."""
