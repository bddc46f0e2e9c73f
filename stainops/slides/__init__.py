"""One slide: reading it, finding its tissue, and fitting its profile."""
