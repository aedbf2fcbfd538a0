site_name: optax_ext
strict: true
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Training:
      - optimizer.md
      - steps.md
      - padding.md
      - losses.md
      - finetuning.md
      - recipes.md
  - Migrating:
      - coming-from.md
      - training-frameworks.md
  - Topics:
      - clipping.md
      - statistics.md
      - accumulation.md
      - precision.md
      - schedules.md
      - segments.md
      - sparse.md
      - diagnosis.md
      - scale.md
      - checkpoints.md
  - Evidence:
      - guarantees.md
      - stability.md
      - performance.md
  - reference.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            members_order: alphabetical
            separate_signature: true
            show_root_heading: true
            show_source: false
