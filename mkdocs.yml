site_name: nesterov
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - Start:
      - index.md
      - choosing.md
      - which-nadam.md
  - Recipes:
      - fewer-steps.md
      - memory.md
      - average.md
      - sparse.md
      - offload.md
      - rules.md
      - trainers.md
  - Use:
      - torch.md
      - muon.md
      - egd.md
      - gpu.md
      - distributed.md
      - numpy.md
      - optax.md
      - keras.md
  - Experiment:
      - reproduce.md
      - claims.md
      - compare.md
      - paths.md
  - Limits:
      - performance.md
      - limits.md
  - Reference:
      - reference.md
      - checkpoints.md
      - architecture.md
