"""A call loads only what it needs."""

import json
import subprocess
import sys

SCRIPT = """
import json, sys
facts = []
sys.addaudithook(lambda event, details: event == "open" and facts.append(str(details[0])))
from eagle3_spec.cli import main
try:
    main(sys.argv[1:])
finally:
    print(json.dumps([[*sys.modules], [path.partition("/facts/")[2] for path in facts if path.endswith(".json")]]))
"""


def loaded(*arguments):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *arguments], text=True)
    return tuple(map(set, json.loads(output.splitlines()[-1])))


def test_the_gate_loads_no_other_command_no_other_result_and_no_other_release(draft):
    modules, facts = loaded("validate", draft.save(), "--depth=structure")
    others = ("fix", "init", "inspect", "inspection", "diff", "probe", "launch", "profile", "synth")
    assert [name for name in modules if name.startswith("eagle3_spec.") and name.split(".")[-1] in others] == []
    assert modules & {"numpy", "torch", "huggingface_hub", "jsonschema", "rich", "gguf", "packaging"} == set()
    assert modules & {"tree_sitter", "yaml", "eagle3_spec.facts.parsers"} == set()
    assert modules & {"eagle3_spec.algorithms.dflash.config", "eagle3_spec.algorithms.dflash.rules"} == set()
    assert sorted(name.partition("/")[0] for name in facts if "/" in name) == ["sglang", "vllm"]


def test_the_version_and_a_schema_need_no_pydantic():
    assert "pydantic" not in loaded("--version")[0] | loaded("schema", "config/v2")[0]
