name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        sessions:
          - lint types core
          - linen nnx haiku
          - equinox treex keras
          - newest
          - distributed examples
          - costly
          - package floors loaders
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - run: python -m pip install nox uv
      - run: nox -s ${{ matrix.sessions }}
