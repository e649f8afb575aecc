# `mkdocs build --strict` writes the manual to site/, and `mkdocs serve` previews it.
site_name: edgeseg
site_description: Segmentation transformers, from labelled images to TensorRT on a robot
# Pages then open from the file system, without a server.
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false  # It would load from a CDN. Pygments highlights at build time instead.
extra_css: [docs/style.css, pygments.css]

# The hook gives the site the repository's layout, so paths here start at the repository root.
hooks: [scripts/mkdocs_hooks.py]
nav:
  - Overview: README.md
  - Getting started:
      - docs/tutorial.md
      - docs/install.md
      - docs/jetson.md
      - docs/troubleshooting.md
  - Training:
      - docs/data.md
      - docs/models.md
      - docs/importing.md
      - docs/training.md
      - docs/teacher.md
  - Exporting:
      - docs/export.md
      - docs/int8.md
  - Running:
      - docs/run.md
      - docs/sources.md
      - docs/runtime.md
      - docs/gpu.md
      - docs/ros.md
  - Reference:
      - docs/reference/cli.md
      - docs/reference/api.md
      - docs/formats.md
      - docs/performance.md
      - edgeseg/starter/MODEL_CARD.md
      - docs/alternatives.md
  - Project:
      - docs/development.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source, so that the build imports no PyTorch.
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^model_config$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
