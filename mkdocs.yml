# `./run docs` builds the manual into build/site, and fails on any warning.
site_name: sparse-attn
site_dir: build/site
use_directory_urls: false  # The pages then open straight from the disk.
hooks: [mkdocs_hooks.py]
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from the network.
  navigation_depth: 3

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy  # That of crl. The page on sparse_attn asks for Google's.
            docstring_section_style: list
            filters: ["!^_", "!(to|from)_tree$"]  # Trees are the saved format, and no part of the API.
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Your recordings:
      - tutorial-curves.md
      - tutorial-parameters.md
      - tutorial-mixing.md
      - tutorial-control.md
      - recordings.md
      - formats.md
      - parameters.md
      - curves.md
      - world-model.md
      - mechanisms.md
  - Sparse attention:
      - converting.md
      - sparsifying.md
      - circuits.md
      - operator.md
      - gpu.md
  - Evidence:
      - results.md
      - papers.md
      - identifiability.md
      - systems.md
      - benchmarks.md
  - API reference:
      - api/crl.md
      - api/crl-modules.md
      - api/sparse_attn.md
  - The project:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
