name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Lint, types, docs and tests
        run: .ci/run
      - uses: actions/setup-python@v6
        id: newest
        with:
          python-version: "3.x"
          update-environment: false
      - name: Test each way of installing the package
        run: make test-install
        env:
          EAGLE3_SPEC_NEWEST_PYTHON: ${{ steps.newest.outputs.python-path }}
      - uses: actions/upload-artifact@v4
        if: matrix.python == '3.11'
        with:
          name: docs
          path: site
  action:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./
        with:
          source: tests/data/golden/specforge-gqa
