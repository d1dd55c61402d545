site_name: monro
site_description: Estimation by stochastic approximation
# Plain .html links work from a directory on disk as well as from a server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]
watch: [src, examples, README.md]

theme:
  name: material
  font: false # The site makes no external requests.
  features: [navigation.sections, navigation.top, content.code.copy, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            heading_level: 3
            line_length: 72
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            show_overloads: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
            merge_init_into_class: true

nav:
  - Home: index.md
  - tutorial.md
  - Population models:
      - fitting.md
      - models.md
      - dynamics.md
      - records.md
      - data.md
      - diagnostics.md
      - simulation.md
      - exposure.md
      - model-search.md
      - model-building.md
      - nonmem.md
      - migrating.md
      - Example files: examples/index.md
  - Other methods:
      - saem.md
      - gains.md
      - traces.md
      - streams.md
      - trials.md
      - trial-looks.md
      - trial-strata.md
      - trial-conduct.md
  - Background:
      - methods.md
      - validation.md
      - benchmarks.md
      - limits.md
      - architecture.md
  - API reference:
      - Overview: api.md
      - reference/models.md
      - reference/observe.md
      - reference/formulas.md
      - reference/data.md
      - reference/fitting.md
      - reference/diagnostics.md
      - reference/plots.md
      - reference/simulation.md
      - reference/exposure.md
      - reference/model-building.md
      - reference/nonmem.md
      - reference/approximation.md
      - reference/stream.md
      - reference/allocation.md
      - reference/errors.md
