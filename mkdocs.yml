site_name: gn_plugins
site_dir: build/site
use_directory_urls: false  # So that the site works from the disk, without a server.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
hooks: [tools/mkdocs_root_pages.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            members_order: source
            merge_init_into_class: true
nav:
  - Home: index.md
  - How to:
      - detectron2.md
      - video.md
      - train.md
      - improve.md
      - deploy.md
      - convert.md
      - python.md
      - gpus.md
      - pretrain.md
      - monitors.md
      - extending.md
      - papers.md
  - Results:
      - results/studies.md
      - results/accuracy.md
      - results/conversion.md
      - results/performance.md
      - results/setup.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/api.md
      - reference/automatic-settings.md
      - reference/detection-data.md
      - reference/classification-data.md
      - reference/data-handling.md
      - reference/models.md
      - reference/norms.md
      - reference/weights.md
      - reference/conversion.md
      - reference/training.md
      - reference/performance.md
      - reference/exports.md
      - reference/monitors.md
      - reference/recipes.md
  - Development:
      - CONTRIBUTING.md
      - reference/architecture.md
      - CHANGELOG.md
