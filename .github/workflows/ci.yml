name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.11", numpy: "numpy==2.0.0"}
          - {os: ubuntu-latest, python: "3.14", numpy: numpy}
          - {os: macos-latest, python: "3.13", numpy: numpy}
          - {os: windows-latest, python: "3.13", numpy: numpy}
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ".[test]" "${{ matrix.numpy }}"
      - run: python -m pytest -n auto
