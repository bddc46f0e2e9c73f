"""The stored images of a slide: writing, reading and moving them."""
