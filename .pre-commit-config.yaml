# The hooks run through uv, so that each tool has the version in uv.lock. Install them with `uv run pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: uv run --locked ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: uv run --locked ruff format --force-exclude
        language: system
        types_or: [python, pyi, jupyter, markdown]
        require_serial: true
      # These two check the whole package, because a change in one file can break another.
      - id: mypy
        name: mypy
        entry: uv run --locked mypy
        language: system
        files: ^((nemo_rl|examples|benchmarks|docs)/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: uv run --locked lint-imports
        language: system
        files: ^(nemo_rl/.*\.py|pyproject\.toml)$
        pass_filenames: false
