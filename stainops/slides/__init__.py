"""What one slide shows: opening it, its white level, masks and verdict, sampling and fitting."""
