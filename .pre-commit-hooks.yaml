- id: eagle3-spec
  name: eagle3-spec
  description: Check the configs of EAGLE-3 drafts against the contract.
  entry: eagle3-spec validate --depth config --quiet
  language: python
  files: (^|/)(config|[^/]*eagle3[^/]*)\.json$
  require_serial: true
