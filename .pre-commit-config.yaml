# The linters of .ci/run, as `make install` put them in .venv, so that no hook downloads anything.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(hpcpar/|pyproject\.toml$)
        pass_filenames: false
      - id: lint-imports
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^(hpcpar/|pyproject\.toml$)
        pass_filenames: false
      - id: shellcheck  # from your system's packages
        name: shellcheck
        entry: shellcheck
        language: system
        types: [shell]
        exclude: \.sbatch$
