site_name: eagle3-spec
site_description: The specification and validator of EAGLE-3 draft checkpoints
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light }
markdown_extensions:
  - attr_list
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
  omitted_files: warn
extra_css: [extra.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            docstring_section_style: list
nav:
  - Quick start: index.md
  - Guides:
      - training.md
      - configs.md
      - gate.md
      - serving.md
      - acceptance.md
      - vocabulary.md
      - speedup.md
      - how-it-works.md
      - dflash.md
  - Reference:
      - limits.md
      - reference/compatibility.md
      - reference/glossary.md
      - reference/config.md
      - reference/tensors.md
      - reference/dflash.md
      - reference/rules.md
      - reference/cli.md
      - reference/results.md
      - reference/api.md
  - Project:
      - evidence.md
      - performance.md
      - contributing.md
