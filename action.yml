name: eagle3-spec
description: Validate EAGLE-3 draft checkpoints before they are published.
inputs:
  source:
    description: Folders, configs or Hub repositories, one a line.
    required: true
  depth:
    description: config, structure, values or forward. forward installs torch.
  profile:
    description: The name or file of a profile.
  expect-parameters:
    description: The total that the draft must have.
  target:
    description: The model that the draft is for.
  engine:
    description: Engines whose verdicts gate the run, with commas between.
  tp:
    description: The tensor-parallel size.
  contract:
    description: v1 demands a classic draft.
  select:
    description: Count only these rules or families, with commas between.
  ignore:
    description: Do not count these rules or families, with commas between.
  fail-on:
    description: error or warning.
  format:
    description: github, text, json, sarif, junit or markdown.
    default: github
  output:
    description: A file to write that format to.
  python:
    description: The interpreter to use, 3.11 or newer.
    default: python3
runs:
  using: composite
  steps:
    - name: Install eagle3-spec
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        DEPTH: ${{ inputs.depth }}
      run: |
        extra=""
        if [ "$DEPTH" = forward ]; then extra="[torch]"; fi
        "$PYTHON" -m venv "$RUNNER_TEMP/eagle3-spec"
        "$RUNNER_TEMP/eagle3-spec/bin/pip" install --quiet "$GITHUB_ACTION_PATH$extra"
    - name: Validate
      shell: bash
      # Inputs reach the script as variables, so that none is ever read as shell code.
      env:
        SOURCE: ${{ inputs.source }}
        DEPTH: ${{ inputs.depth }}
        PROFILE: ${{ inputs.profile }}
        EXPECT_PARAMETERS: ${{ inputs.expect-parameters }}
        TARGET: ${{ inputs.target }}
        ENGINE: ${{ inputs.engine }}
        TP: ${{ inputs.tp }}
        CONTRACT: ${{ inputs.contract }}
        SELECT: ${{ inputs.select }}
        IGNORE: ${{ inputs.ignore }}
        FAIL_ON: ${{ inputs.fail-on }}
        FORMAT: ${{ inputs.format }}
        OUTPUT: ${{ inputs.output }}
      run: |
        arguments=()
        option() { if [ -n "$2" ]; then arguments+=("--$1=${2//$'\n'/,}"); fi; }
        option depth "$DEPTH"
        option profile "$PROFILE"
        option expect-parameters "$EXPECT_PARAMETERS"
        option target "$TARGET"
        option engine "$ENGINE"
        option tp "$TP"
        option contract "$CONTRACT"
        option select "$SELECT"
        option ignore "$IGNORE"
        option fail-on "$FAIL_ON"
        option format "$FORMAT"
        option output "$OUTPUT"
        arguments+=(--)
        while read -r source; do
          if [ -n "$source" ]; then arguments+=("$source"); fi
        done <<< "$SOURCE"
        "$RUNNER_TEMP/eagle3-spec/bin/eagle3-spec" validate "${arguments[@]}"
