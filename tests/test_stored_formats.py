"""What was released keeps working. An earlier release wrote or accepted everything in data/released."""

import argparse
import inspect
import json
import re
import shutil

import pytest
import torch
from jsonschema import Draft202012Validator

import eagle3_spec
from eagle3_spec import Comparison, FixResult, Inspection, Launch, ProbeReport, Report, runtime
from eagle3_spec.cli.dispatch import build_parser
from testkit import DATA
from testkit.drafts import Draft, Q, found

RELEASED = DATA / "released"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
SCHEMAS = json.loads((RELEASED / "schemas.json").read_text())
MODELS = {
    "validate": (Report, "report/v1"),
    "probe": (ProbeReport, "probe/v1"),
    "inspect": (Inspection, "inspect/v1"),
    "launch": (Launch, "launch/v1"),
    "fix": (FixResult, "fix/v1"),
    "diff": (Comparison, "diff/v1"),
}
# Where a schema was corrected on purpose.
CORRECTED = {
    # v1 passed Qwen3 layers, experts and parallel drafting, none of which is a classic draft.
    "config/v1": (
        "/properties/architectures/items/pattern",
        "/properties/parallel_drafting/",
        "/$defs/EagleConfigV1/properties/parallel_draft_step/anyOf/0/maximum",
        "/allOf/",
    ),
    # allOf holds errors that the library has always reported. hidden_act gained the values that it only warns of.
    "config/v2": ("/allOf/", "/properties/hidden_act/"),
    "speculators/v1": ("/allOf/", "/$defs/LayerConfig/properties/hidden_act/"),
}


def stored(command):
    return [json.loads(line) for line in (RELEASED / f"{command}.jsonl").read_text().splitlines()]


def leaves(value, path=""):
    """Each scalar or empty container, by its path."""
    if not value or not isinstance(value, dict | list):
        return {path: value}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for step, member in members for key, leaf in leaves(member, f"{path}/{step}").items()}


def keys(value, path=""):
    """The path of each JSON key. The items of a list share one path."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in (f"{path}/{name}", *keys(item, f"{path}/{name}"))}
    return set()


def test_the_names_are_still_exported():
    assert set(SURFACE["names"]) <= set(eagle3_spec.__all__) <= set(dir(eagle3_spec))
    assert all(getattr(eagle3_spec, name) for name in eagle3_spec.__all__)


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_a_function_keeps_its_arguments_and_adds_only_optional_ones(name):
    function = getattr(runtime if name == "load_draft" else eagle3_spec, name)
    arguments = [
        [item.name, item.kind.name, None if item.default is item.empty else repr(item.default)]
        for item in inspect.signature(function).parameters.values()
    ]
    released = SURFACE["functions"][name]
    if name == "probe_checkpoint":  # None stands for each algorithm's own default, which is 3 for EAGLE-3
        released = [[*item[:2], "None"] if item[0] == "steps" else item for item in released]
    positional = [item[:2] for item in released if item[1] != "KEYWORD_ONLY"]
    assert [item[:2] for item in arguments[: len(positional)]] == positional
    # A required argument may gain a default.
    assert [
        item for item in released if item not in arguments and not (item[2] is None and item[:2] in positional)
    ] == []
    assert [item for item in arguments if item not in released and item[2] is None] == []


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_keeps_its_flags_and_adds_only_optional_ones(command):
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    actions = {
        name: item for item in commands.choices[command]._actions for name in item.option_strings or [item.metavar]
    }
    released = SURFACE["commands"][command]
    if command == "explain":  # only --help shows the name of a positional argument, and this one was renamed
        actions["RULE"] = actions.pop("NAME")
    for name, flag in released.items():
        assert actions[name].nargs in (flag["nargs"], *([] if actions[name].option_strings else ["*"]))
        assert set(flag["choices"]) <= set(actions[name].choices or ())
    assert all(released[name]["required"] for name, action in actions.items() if action.required)


def test_each_rule_keeps_its_slug_and_its_family(cli):
    rules = [json.loads(line) for line in cli("rules", "--format=json")[1].splitlines()]
    assert SURFACE["rules"].items() <= {rule["rule"]: rule["family"] for rule in rules}.items()


@pytest.mark.parametrize("engine", SURFACE["engines"])
def test_each_engine_name_is_still_understood(draft, target, engine):
    assert draft.validate(target=target, engines=[engine]).ok


def test_the_json_keeps_its_keys(tmp_path, target, cli):
    sound, other_taps = Draft(tmp_path / "sound").save(), Draft(tmp_path / "taps").ids([0, 3, 7]).save()
    broken, pair = Draft(tmp_path / "broken").set(head_dim=8).save(), (other_taps, "--target", target)
    calls = {
        "validate": [(sound, "--depth=forward", "--device=cpu"), (broken,), (*pair, "--engine=trtllm")],
        "inspect": [pair],
        "launch": [(*pair, "--engine=sglang")],
        "fix": [(other_taps, tmp_path / "out", "--target", target)],
        "diff": [(sound, other_taps), (sound, Draft(tmp_path / "later").trained().save())],
        "rules": [()],
    }
    for command, variants in calls.items():
        lines = [line for call in variants for line in cli(command, *call, "--format=json")[1].splitlines()]
        assert keys(stored(command)) - keys([json.loads(line) for line in lines]) == set(), command


@pytest.mark.parametrize("command", MODELS)
def test_a_stored_result_opens_whole(cli, command):
    model, name = MODELS[command]
    schema = Draft202012Validator(json.loads(cli("schema", name)[1]))
    for record in stored(command):
        schema.validate(record)
        opened = model.model_validate_json(json.dumps(record))
        assert leaves(record).items() <= leaves(opened.model_dump(mode="json")).items()
        assert str(opened)


def test_a_stored_profile_still_pins(draft):
    assert draft.validate(profile=RELEASED / "profile.json").ok
    assert found(draft.unset("head_dim").validate(profile=RELEASED / "profile.json")) == ["profile-mismatch"]


def test_stored_settings_still_apply(draft, cli, tmp_path, monkeypatch):
    shutil.copy(RELEASED / "settings.toml", tmp_path / "pyproject.toml")
    monkeypatch.chdir(tmp_path)
    status, out, _ = cli("validate", draft.set(tie_word_embeddings=True).save())
    assert status == 0
    assert "served with vLLM only" in out
    assert cli("validate", draft.set(eos_token_id=999).save())[0] == 1
    assert cli("validate", Draft(tmp_path / "nan").poke(Q, (0, 0), torch.nan).save())[0] == 1


def test_a_draft_that_the_release_fixed_still_serves(draft, target):
    draft.config = json.loads((RELEASED / "fixed-config.json").read_text())
    report = draft.validate(target=target, engines=["sglang", "vllm"])
    assert report.findings == []
    assert [verdict.taps for verdict in report.engines.values()] == [[1, 4, 8]] * 2


def constraints(schema):
    for part in (schema, *schema.get("$defs", {}).values()):
        part["required"] = dict.fromkeys(part.get("required", ()), True) or None  # their order means nothing
    return {path: value for path, value in leaves(schema).items() if not path.endswith(("/description", "/title"))}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_keeps_its_constraints(cli, name):
    """A result may gain optional keys. A config may not, since a key that was free would gain a type."""
    old, new = constraints(SCHEMAS[name]), constraints(json.loads(cli("schema", name)[1]))
    changed = {path for path in old if path not in new or old[path] != new[path]}
    added = set(new) - set(old)
    if name in ("report/v1", "probe/v1"):
        fields = tuple({match[0] for path in old if (match := re.match(r".*/properties/\w+/", path))})
        required = tuple({field.partition("/properties/")[0] + "/required/" for field in fields})  # of released objects
        added = {path for path in added if path.startswith(fields + required)}
        changed -= {"/properties/tool_version/default"}
    assert {path for path in changed | added if not path.startswith(CORRECTED.get(name, ()))} == set()
