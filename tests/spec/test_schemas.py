"""The shipped schemas, checked with jsonschema alone, accept the same configs as the library."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from eagle3_spec import Report
from eagle3_spec.algorithms import find_algorithm
from eagle3_spec.algorithms.dflash.algorithm import DFLASH, DSPARK
from eagle3_spec.algorithms.eagle3.config import ConfigV2, EagleConfig, SpeculatorsConfig
from eagle3_spec.spec import schemas
from eagle3_spec.spec.config.models import LayerConfig, RopeConfig
from eagle3_spec.spec.paths import ABSENT, walk
from testkit import ROOT
from testkit.drafts import CONFIG, IDS, Draft, validate
from tests.rules.test_rules import CASES
from tests.strategies import JSON, SCALARS, edited, speculators_edits, standard_edits

FILES = {name: (ROOT / "schemas" / f"{name}.json").read_text("utf-8") for name in schemas.NAMES}
VALIDATORS = {name: Draft202012Validator(json.loads(text)) for name, text in FILES.items() if "tensors/" not in name}
SPECULATORS = Draft("unused").speculators().config
STANDARD_PATHS = [
    *((key,) for key in ConfigV2.model_fields),
    *(("eagle_config", key) for key in EagleConfig.model_fields),
    *(("rope_scaling", key) for key in RopeConfig.model_fields),
]
SPECULATORS_PATHS = [
    *((key,) for key in SpeculatorsConfig.model_fields),
    *(("transformer_layer_config", key) for key in LayerConfig.model_fields),
    *(path for path, _ in walk(SPECULATORS["speculators_config"], ("speculators_config",))),
]
VALUES = st.just(ABSENT) | SCALARS | st.lists(SCALARS, max_size=4) | JSON
YARN = {"rope_type": "yarn", "factor": 4.0}
# One change for each entry of the allOf in config/v2, in the same order. Each breaks only that entry.
ONE_ERROR_EACH = [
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
INVALID_CONFIGS = [edited(CONFIG, [((key,), value) for key, value in change.items()]) for change in ONE_ERROR_EACH]


def compares_large_counts(finding):
    """Return whether the finding compares two counts that are both too large for the schemas to list."""
    return all(str(count).isdigit() and int(count) > 8 for count in (finding.expected, finding.actual))


def needs_rope_arithmetic(finding, config):
    layer = config.get("transformer_layer_config", config)
    key = finding.pointer.rpartition("/")[2]
    if finding.expected == "even":  # the schemas check the number of rotated channels only if it is not computed
        return finding.actual != layer.get(key) or "partial_rotary" in str(layer)
    return key in ("high_freq_factor", "short_factor", "long_factor")


# For each rule that the reference lists as checked only by the library, a test of whether a finding is such a case.
LIBRARY_ONLY = {
    "number-type": lambda finding, config: True,
    "head-counts": lambda finding, config: True,
    "head-size": lambda finding, config: True,
    "draft-vocab-size": lambda finding, config: True,
    "config-conflict": lambda finding, config: (
        finding.pointer.endswith("/target_hidden_size") or compares_large_counts(finding)
    ),
    "layer-settings": lambda finding, config: compares_large_counts(finding),
    "rope-conflict": lambda finding, config: any(
        re.match(r"[\d[]", str(value)) for value in (finding.expected, finding.actual)
    ),
    "rope-settings": needs_rope_arithmetic,
    "architecture": lambda finding, config: config["model_type"] not in ("llama", "qwen2", "qwen3"),
    "not-eagle3": lambda finding, config: "EAGLE-1" in finding.actual,
    "contract-version": lambda finding, config: re.search(
        "experts|parallel drafting|in its attention", finding.message
    ),
}


def is_library_only(finding, config):
    """Return whether the finding is one of the errors that no schema can express."""
    return finding.rule in LIBRARY_ONLY and LIBRARY_ONLY[finding.rule](finding, config)


def accepts(name, config):
    """Return whether the schema accepts the config, and assert that the library agrees."""
    report = validate(config, contract="v1" if name == "config/v1" else None)
    is_valid = VALIDATORS[name].is_valid(config)
    if report.ok:
        assert is_valid, [error.message for error in VALIDATORS[name].iter_errors(config)]
    elif is_valid:
        assert [finding.message for finding in report.failures if not is_library_only(finding, config)] == []
    return is_valid


@settings(max_examples=max(settings().max_examples, 400))
@given(standard_edits() | st.lists(st.tuples(st.sampled_from(STANDARD_PATHS), VALUES), max_size=1))
def test_the_library_and_the_schemas_agree_on_a_standard_config(edits):
    config = edited(CONFIG, edits)
    assert accepts("config/v2", config) >= accepts("config/v1", config)


@pytest.mark.parametrize("invalid", INVALID_CONFIGS)
@settings(max_examples=settings().max_examples // 2)
@given(st.just([]) | standard_edits())
def test_the_library_and_the_schema_agree_on_edits_of_each_invalid_config(invalid, edits):
    accepts("config/v2", edited(invalid, edits))


@settings(max_examples=max(settings().max_examples, 300))
@given(speculators_edits() | st.lists(st.tuples(st.sampled_from(SPECULATORS_PATHS), VALUES), max_size=1))
def test_the_library_and_the_schema_agree_on_a_speculators_config(edits):
    accepts("speculators/v1", edited(SPECULATORS, edits))


def test_the_reference_lists_what_only_the_library_checks():
    section = (ROOT / "docs/reference/config.md").read_text("utf-8").partition("## What only validate checks")[2]
    assert re.findall(r"^\| \[`([\w-]+)`\]", section, re.M) == list(LIBRARY_ONLY)


def test_the_library_and_the_schema_agree_on_each_rules_test_case(tmp_path):
    configs = []
    for index, case in enumerate(CASES):
        case.values[3](draft := Draft(tmp_path / str(index)))
        configs += [draft.config] if "NaN" not in json.dumps(draft.config) else []  # NaN is not JSON
    verdicts = {
        accepts("speculators/v1" if "speculators_config" in config else "config/v2", config) for config in configs
    }
    assert verdicts == {True, False}


def test_each_cross_field_constraint_rejects_a_config_that_no_other_does():
    validator = VALIDATORS["config/v2"]
    constraints = validator.schema["allOf"]
    assert len(ONE_ERROR_EACH) == len(constraints)
    for index, config in enumerate(INVALID_CONFIGS):
        assert {tuple(error.schema_path)[:2] for error in validator.iter_errors(config)} == {("allOf", index)}
        assert constraints[index]["title"] in {finding.rule for finding in validate(config).failures}


def test_the_valid_drafts_in_the_corpus_pass_and_the_targets_do_not(reference_data):
    verdicts = {}
    for entry in json.loads((reference_data / "corpus/index.json").read_text()):
        if entry["file"].startswith(("drafts/", "targets/", "not-eagle3/")):
            config = json.loads((reference_data / "corpus" / entry["file"]).read_bytes())
            if find_algorithm(config, {}) in (DFLASH, DSPARK):
                continue  # a DFlash or DSpark draft, which has its own schemas
            name = "speculators/v1" if "transformer_layer_config" in config else "config/v2"
            verdicts.setdefault(entry.get("verdict") or entry["file"].partition("/")[0], set()).add(
                accepts(name, config)
            )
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
