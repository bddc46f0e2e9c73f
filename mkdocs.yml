# `uv run mkdocs serve` shows the manual. Every page must also read well as plain Markdown.
site_name: stainops
site_description: Make archives of H&E whole-slide images ready for machine learning.
use_directory_urls: false # The built pages can then be opened from a disk.

theme:
  name: material
  font: false # The theme's fonts would be loaded from Google.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  icon:
    logo: material/microscope
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: deep purple, accent: pink}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: deep purple, accent: pink}

hooks: [scripts/manual_hooks.py]
watch: [stainops, examples, CHANGELOG.md, CONTRIBUTING.md]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # A pydantic model's arguments are its fields, which are not in a signature.
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            extensions: ["scripts/manual_hooks.py:DocstringsForSite"]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: "*.py.md"

nav:
  - Start:
      - Home: index.md
      - Install: install.md
      - Tutorial: tutorial.md
      - From torchstain, TIAToolbox or TRIDENT: other-tools.md
      - Upgrading: upgrading.md
  - How to:
      - Prepare a dataset:
          - Run on your own slides: your-slides.md
          - Use TCGA, Camelyon or a spreadsheet: recipes.md
          - Use pre-cut patches: patches.md
          - Review slides: report.md
          - Correct a mistake: corrections.md
          - Change the look: look.md
      - Train a model:
          - Normalise single images: python.md
          - Split patients: splits.md
          - Train on tiles: training.md
          - Train on features: features.md
          - Choose a preprocessing: audit.md
          - Use STAMP, CLAM or TRIDENT: sharing.md
          - Apply a model to a new slide: inference.md
          - Report an experiment: publishing.md
      - Keep it running:
          - Use buckets: storage.md
          - Operate a dataset: operations.md
          - Run on a schedule or a cluster: deployment.md
  - Reference:
      - Interfaces:
          - Command line: cli.md
          - Python API: api.md
          - Encoders: encoders.md
      - Inputs:
          - Archives: archives.md
          - Slide formats: slides.md
          - Cohort tables: tables.md
          - Annotations: annotations.md
      - Outputs:
          - The dataset: output.md
          - Images and viewers: images.md
          - The tile index: tiles.md
      - The project:
          - Glossary: glossary.md
          - Changelog: CHANGELOG.md
          - Contributing: CONTRIBUTING.md
  - Explanations:
      - What a dataset remembers: memory.md
      - Stain methods: methods.md
      - Masks, stains and flags: quality.md
      - Does normalising help a model?: evidence.md
      - Performance: performance.md
