"""The shipped schemas, read by jsonschema alone, give the library's verdict on a config."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from eagle3_spec import Report
from eagle3_spec.algorithms.eagle3.config import ConfigV2, EagleConfig, SpeculatorsConfig
from eagle3_spec.spec import schemas
from eagle3_spec.spec.config.models import LayerConfig, RopeConfig
from eagle3_spec.spec.paths import ABSENT, walk
from testkit import ROOT
from testkit.drafts import CONFIG, IDS, Draft, validate
from tests.rules.test_rules import CASES
from tests.strategies import JSON, SCALARS, edited, flat_edits, nested_edits

FILES = {name: (ROOT / "schemas" / f"{name}.json").read_text("utf-8") for name in schemas.NAMES}
VALIDATORS = {name: Draft202012Validator(json.loads(text)) for name, text in FILES.items() if name != "tensors/v1"}
NESTED = Draft("unused").speculators().config
FLAT_PLACES = [
    *((key,) for key in ConfigV2.model_fields),
    *(("eagle_config", key) for key in EagleConfig.model_fields),
    *(("rope_scaling", key) for key in RopeConfig.model_fields),
]
NESTED_PLACES = [
    *((key,) for key in SpeculatorsConfig.model_fields),
    *(("transformer_layer_config", key) for key in LayerConfig.model_fields),
    *(path for path, _ in walk(NESTED["speculators_config"], ("speculators_config",))),
]
VALUES = st.just(ABSENT) | SCALARS | st.lists(SCALARS, max_size=4) | JSON
YARN = {"rope_type": "yarn", "factor": 4.0}
ONE_FAULT_EACH = [
    {"model_type": "medusa"},
    {
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 32,
        "draft_vocab_size": ABSENT,
        "eagle_config": ABSENT,
    },
    {"architectures": ["MistralForCausalLM"]},
    {"eagle_config": {IDS: [1, 1, 8]}},
    {IDS: [2, 6]},
    {"norm_before_fc": True, "eagle_config": {"norm_before_fc": False}},
    {"dtype": "half"},
    {"head_dim": 15},
    {"layer_types": ["full_attention"] * 2},
    {"layer_types": ["sliding_attention"]},
    {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}},
    {"rope_scaling": {"factor": 8.0}},
    {"rope_theta": None},
    {"rope_scaling": YARN, "rope_parameters": {"type": "default"}},
    {"rope_scaling": YARN, "rope_parameters": YARN | {"beta_fast": 16}},
]
FAULTY = [edited(CONFIG, [((key,), value) for key, value in change.items()]) for change in ONE_FAULT_EACH]
# The messages of the errors that the reference lists as the library's alone.
LIBRARY_ONLY = {
    "number-type": "",
    "head-counts": "",
    "head-size": "",
    "draft-vocab-size": "",
    "config-conflict": r"the width|aux states (9|\d\d+), but .* gives (9|\d\d+)\.",
    "layer-settings": r"has (9|\d\d+) entries, but num_hidden_layers is (9|\d\d+)\.",
    "rope-conflict": r" is [\d[]",
    "rope-settings": "is below low_freq|entries, for|in pairs",
    "architecture": "",
    "not-eagle3": "EAGLE-1",
    "contract-version": "experts|parallel drafting|depends on|in its attention",
}


def is_library_only(finding, config):
    layer = config.get("transformer_layer_config", config)
    if finding.rule == "architecture":
        return config["model_type"] not in ("llama", "qwen2", "qwen3")
    if "in pairs" in finding.message:
        return finding.actual != layer.get(finding.pointer.rpartition("/")[2]) or "partial_rotary" in str(layer)
    return finding.rule in LIBRARY_ONLY and re.search(LIBRARY_ONLY[finding.rule], finding.message)


def accepts(name, config):
    """The schema's verdict, which must be the library's."""
    report = validate(config, contract="v1" if name == "config/v1" else None)
    is_valid = VALIDATORS[name].is_valid(config)
    if report.ok:
        assert is_valid, [error.message for error in VALIDATORS[name].iter_errors(config)]
    elif is_valid:
        assert [item.message for item in report.failures if not is_library_only(item, config)] == []
    return is_valid


@settings(max_examples=max(settings().max_examples, 400))
@given(flat_edits() | st.lists(st.tuples(st.sampled_from(FLAT_PLACES), VALUES), max_size=1))
def test_the_library_and_the_schemas_agree_on_a_flat_config(edits):
    config = edited(CONFIG, edits)
    assert accepts("config/v2", config) >= accepts("config/v1", config)


@pytest.mark.parametrize("faulty", FAULTY)
@settings(max_examples=settings().max_examples // 2)
@given(st.just([]) | flat_edits())
def test_they_agree_near_each_fault_across_fields(faulty, edits):
    accepts("config/v2", edited(faulty, edits))


@settings(max_examples=max(settings().max_examples, 300))
@given(nested_edits() | st.lists(st.tuples(st.sampled_from(NESTED_PLACES), VALUES), max_size=1))
def test_the_library_and_the_schema_agree_on_a_speculators_config(edits):
    accepts("speculators/v1", edited(NESTED, edits))


def test_the_reference_lists_what_only_the_library_checks():
    section = (ROOT / "docs/reference/config.md").read_text("utf-8").partition("## What only the library checks")[2]
    assert re.findall(r"^\| \[`([\w-]+)`\]", section, re.M) == list(LIBRARY_ONLY)


def test_the_schema_agrees_on_the_config_of_each_rules_own_case(tmp_path):
    configs = []
    for index, case in enumerate(CASES):
        case.values[3](draft := Draft(tmp_path / str(index)))
        configs += [draft.config] if "NaN" not in json.dumps(draft.config) else []  # NaN is not JSON
    verdicts = [accepts("speculators/v1" if "speculators_config" in item else "config/v2", item) for item in configs]
    assert {*verdicts} == {True, False}


def test_each_constraint_across_fields_refuses_a_config_that_no_other_does():
    assert len(ONE_FAULT_EACH) == len(VALIDATORS["config/v2"].schema["allOf"])
    for index, config in enumerate(FAULTY):
        assert {tuple(error.schema_path)[:2] for error in VALIDATORS["config/v2"].iter_errors(config)} == {
            ("allOf", index)
        }
        assert VALIDATORS["config/v2"].schema["allOf"][index]["title"] in {
            item.rule for item in validate(config).failures
        }


def test_the_corpus_sound_drafts_pass_and_its_targets_do_not(reference_data):
    verdicts = {}
    for item in json.loads((reference_data / "corpus/index.json").read_text()):
        if item["file"].startswith(("drafts/", "targets/", "not-eagle3/")):
            config = json.loads((reference_data / "corpus" / item["file"]).read_bytes())
            name = "speculators/v1" if "transformer_layer_config" in config else "config/v2"
            verdicts.setdefault(item.get("verdict") or item["file"].partition("/")[0], set()).add(accepts(name, config))
    assert (verdicts["ok"], verdicts["targets"]) == ({True}, {False})


@pytest.mark.parametrize(
    ("change", "v1", "v2"),
    [
        ({"hidden_size": 4096.0}, True, True),
        ({"unknown": [1]}, True, True),
        ({"fc_norm": True}, False, True),
        ({"num_hidden_layers": 2}, False, True),
        ({"hidden_act": "gelu"}, False, True),
        ({"is_causal": False}, False, True),
        ({"fc_norm": 0}, False, False),
        ({"num_hidden_layers": True}, False, False),
        ({"hidden_size": "4096"}, False, False),
        ({"hidden_size": 0.5}, False, False),
    ],
)
def test_known_verdicts(change, v1, v2):
    assert (accepts("config/v1", CONFIG | change), accepts("config/v2", CONFIG | change)) == (v1, v2)


def test_the_command_prints_each_shipped_file(cli):
    assert {path.relative_to(ROOT / "schemas").as_posix() for path in ROOT.glob("schemas/*/*")} == {
        f"{name}.json" for name in FILES
    }
    assert {name: cli("schema", name)[1] for name in FILES} == FILES


@pytest.mark.parametrize("name", VALIDATORS)
def test_schema_is_valid_and_describes_every_field(name):
    schema = VALIDATORS[name].schema
    Draft202012Validator.check_schema(schema)
    fields = {path: value for path, value in walk(schema) if path[-2:-1] == ("properties",) and path[0] != "allOf"}
    assert fields
    assert [path for path, field in fields.items() if not field.get("description")] == []


@pytest.mark.parametrize("head_dim", [16, 8, "x"])
def test_report_meets_its_schema_and_opens_again(draft, head_dim):
    report = draft.set(head_dim=head_dim).validate(depth="forward")
    VALIDATORS["report/v1"].validate(json.loads(report.model_dump_json()))
    assert Report.model_validate_json(report.model_dump_json()) == report
