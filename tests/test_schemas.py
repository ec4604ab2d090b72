import json
from pathlib import Path

import pytest
from drafts import CONFIG, Draft
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import ValidationError
from strategies import JSON, SCALARS

from eagle3_spec import Report
from eagle3_spec.spec import schemas
from eagle3_spec.spec.config.models import ConfigV2, EagleConfig, LayerConfig, RopeConfig
from eagle3_spec.spec.config.speculators import SpeculatorsConfig
from eagle3_spec.spec.pointers import ABSENT, replaced, walk

SCHEMAS = Path(__file__).parent.parent / "schemas"
VALIDATORS = {
    name: Draft202012Validator(json.loads((SCHEMAS / f"{name}.json").read_text("utf-8"))) for name in schemas.MODELS
}
NESTED = Draft("unused").speculators().config
FLAT_PLACES = [
    *((key,) for key in ConfigV2.model_fields),
    *(("eagle_config", key) for key in EagleConfig.model_fields),
    *(("rope_scaling", key) for key in RopeConfig.model_fields),
]
NESTED_PLACES = [
    *((key,) for key in SpeculatorsConfig.model_fields),
    *(("transformer_layer_config", key) for key in LayerConfig.model_fields),
    *(place for place, _ in walk(NESTED["speculators_config"], ("speculators_config",))),
]
VALUES = st.just(ABSENT) | SCALARS | st.lists(SCALARS, max_size=4) | JSON


def accepts(name, config):
    """The verdict, on which the model and the exported schema must agree."""
    try:
        schemas.MODELS[name].model_validate(config)
    except ValidationError:
        assert not VALIDATORS[name].is_valid(config)
        return False
    VALIDATORS[name].validate(config)
    return True


@settings(max_examples=600)
@given(st.sampled_from(FLAT_PLACES), VALUES)
def test_pydantic_and_the_schemas_accept_the_same_configs(place, value):
    config = replaced(CONFIG, place, value)
    assert accepts("config/v2", config) >= accepts("config/v1", config)


@settings(max_examples=300)
@given(st.sampled_from(NESTED_PLACES), VALUES)
def test_pydantic_and_the_schema_accept_the_same_speculators_configs(place, value):
    config = replaced(NESTED, place, value)
    assert accepts("speculators/v1", config) == VALIDATORS["speculators/v1"].is_valid(config)


@pytest.mark.parametrize(
    ("change", "v1", "v2"),
    [
        ({"hidden_size": 4096.0}, True, True),
        ({"unknown": [1]}, True, True),
        ({"fc_norm": True}, False, True),
        ({"num_hidden_layers": 2}, False, True),
        ({"fc_norm": 0}, False, False),
        ({"num_hidden_layers": True}, False, False),
        ({"hidden_size": "4096"}, False, False),
        ({"hidden_size": 0.5}, False, False),
    ],
)
def test_known_verdicts(change, v1, v2):
    assert (accepts("config/v1", CONFIG | change), accepts("config/v2", CONFIG | change)) == (v1, v2)


def test_committed_schemas_are_not_stale():
    committed = {path.relative_to(SCHEMAS).as_posix(): path.read_text("utf-8") for path in SCHEMAS.rglob("*.json")}
    assert committed == {f"{name}.json": schemas.schema_text(name) for name in schemas.MODELS}


@pytest.mark.parametrize("name", schemas.MODELS)
def test_schema_is_valid_and_describes_every_field(name):
    schema = VALIDATORS[name].schema
    Draft202012Validator.check_schema(schema)
    fields = {place: value for place, value in walk(schema) if place[-2:-1] == ("properties",)}
    assert fields
    assert [place for place, field in fields.items() if not field.get("description")] == []


@pytest.mark.parametrize("head_dim", [16, 8, "x"])
def test_report_meets_its_schema_and_opens_again(draft, head_dim):
    report = draft.set(head_dim=head_dim).validate(depth="forward")
    VALIDATORS["report/v1"].validate(json.loads(report.model_dump_json()))
    assert Report.model_validate_json(report.model_dump_json()) == report
