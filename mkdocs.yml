site_name: lightning_ood
site_description: Calibrated out-of-distribution flags and metrics for PyTorch Lightning
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Getting started: index.md
  - Recipes: recipes.md
  - Guides:
      - Flags: flags.md
      - Where and why: where-and-why.md
      - What is watched: layers.md
      - Scores and detectors: detectors.md
      - Serving: serving.md
      - Large data and many devices: scaling.md
  - Reference:
      - Glossary: glossary.md
      - Logged keys: logged-keys.md
      - What is supported: support.md
      - Benchmarks: benchmarks.md
      - API: api.md
      - Architecture: architecture.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
