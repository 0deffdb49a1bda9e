site_name: tinygrad_mlp
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}
extra_css: [manual.css]
use_directory_urls: false
hooks: [docs/make_reference.py]
exclude_docs: "*.py"
validation: {anchors: warn, omitted_files: warn}
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            extensions: [docs/make_field_docs.py]
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - Start: index.md
  - installing.md
  - backpropagation.md
  - networks.md
  - training.md
  - distributions.md
  - gradient-checking.md
  - pictures.md
  - gallery.md
  - transforms.md
  - numpy.md
  - ops.md
  - compile.md
  - performance.md
  - from-pytorch.md
  - mistakes.md
  - checkpoints.md
  - examples.md
  - architecture.md
  - Reference:
      - reference/top.md
      - reference/functions.md
      - reference/methods.md
      - reference/ops.md
      - reference/autograd.md
      - reference/func.md
      - reference/linalg.md
      - reference/special.md
      - reference/return_types.md
      - reference/nn.md
      - reference/functional.md
      - reference/init.md
      - reference/optim.md
      - reference/lr_scheduler.md
      - reference/distributions.md
      - reference/data.md
      - reference/check.md
      - reference/viz.md
      - reference/compiler.md
      - reference/sklearn.md
