"""An encoder's features of the tiles. Only `networks` imports torch."""
