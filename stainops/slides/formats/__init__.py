"""The file formats of slides. Each reader finds the tiles; `tiles` fetches, decodes and assembles them."""
