"""The masks of a slide: its background, tissue and artefacts."""
