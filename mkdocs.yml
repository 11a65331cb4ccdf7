site_name: weakshot
site_description: Train image classifiers from noisy web images, and find the wrong ones
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another site.
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/clean.md
      - guides/review.md
      - guides/finetune.md
      - guides/cluster.md
      - guides/sizing.md
      - guides/reproduce.md
  - Concepts:
      - concepts/architecture.md
      - concepts/auto.md
      - concepts/methods.md
      - concepts/relevance.md
      - concepts/embedding.md
      - concepts/copies.md
      - concepts/workers.md
      - concepts/departures.md
      - concepts/testing.md
      - concepts/glossary.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/sources.md
      - reference/names.md
      - reference/packing.md
      - reference/runs.md
      - reference/review.md
      - reference/export.md
      - reference/tuning.md
      - reference/storage.md
      - reference/clusters.md
      - reference/faults.md
      - reference/recipes.md
      - reference/baselines.md
  - figures.md
