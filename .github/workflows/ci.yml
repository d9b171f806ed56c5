# Lint, types, docs and both test suites, as a normal user. .ci/run also cuts the tests off from the network, which
# needs root.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: ${{ matrix.minutes }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Lint, types and docs
            minutes: 20
            commands: |
              uv run ruff check .
              uv run ruff format --check .
              uv run lint-imports
              uv run mypy
              uv run sphinx-build -W docs site
          - name: Quick tests
            minutes: 30
            commands: uv run pytest
          - name: Slow tests
            minutes: 60
            commands: uv run pytest -m slow
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version

      # The tests of the code reward need its sandbox, whose user namespaces Ubuntu forbids by default.
      - name: Install bubblewrap
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq bubblewrap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0

      # The environment takes about 9 GB, and a runner guarantees only 14 GB. With uv's cache on the workspace's file
      # system, the environment's files are hard links into the cache and not a second copy.
      - name: Install
        env:
          UV_CACHE_DIR: ${{ runner.temp }}/uv-cache
          UV_LINK_MODE: hardlink
        run: |
          pip install --no-cache-dir uv
          uv sync --locked --group benchmark  # one test compares with TRL
          uv cache clean
          df -h .

      - name: ${{ matrix.name }}
        env:
          UV_NO_SYNC: "1"
        run: ${{ matrix.commands }}
