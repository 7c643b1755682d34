site_name: jaxdr
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            separate_signature: true
            filters: ["!^_"]
nav:
  - index.md
  - estimators.md
  - data.md
  - learners.md
  - diagnostics.md
  - simulation.md
  - scale.md
  - methods.md
  - validation.md
  - benchmarks.md
  - migrating.md
  - architecture.md
  - api.md
