site_name: jaxjoint
site_description: Bayesian joint models of longitudinal and time-to-event data
strict: true
use_directory_urls: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - oncology.md
  - jmbayes2.md
  - r.md
  - limits.md
  - How to:
      - how-to/markers.md
      - how-to/association.md
      - how-to/events.md
      - how-to/validate.md
      - how-to/converge.md
  - Reference:
      - formulas.md
      - markers.md
      - events.md
      - data.md
      - priors.md
      - fits.md
      - prediction.md
      - decisions.md
      - checks.md
      - scale.md
      - command.md
      - files.md
      - api.md
  - Methods: [model.md, sampler.md]
  - Evidence: [benchmarks.md, validation.md]
  - references.md
  - Development: [development.md, architecture.md]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__
