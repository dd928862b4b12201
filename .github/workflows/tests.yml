# The README's tests on each system. Those that need ../shared or a YOLOv5 release skip here: .ci/run has them.
name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.13"]
        torch: [""]
        include:
          - { os: ubuntu-latest, python: "3.10", torch: torch==2.5.1 torchvision==0.20.1 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: python -m pip install -e ".[test]" ${{ matrix.torch }}
      - run: yolosurgery demo
      - run: CI=false python -m pytest -n auto --maxprocesses 4
