"""The detectors behind a slide's survey: its white level, tissue and artefacts."""
