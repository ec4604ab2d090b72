"""Profiles and expected parameter counts, including the profiles that `eagle3-spec profile` writes."""

import json

import pytest

from eagle3_spec import UsageError
from testkit.drafts import found, only, validate
from testkit.kimi import KIMI


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    return write


def test_kimi_has_the_published_count(write):
    report = validate(write("kimi.json", KIMI), profile="kimi-k2-instruct", expect_parameters=1_191_144_704)
    counted = report.parameters
    assert (counted.total, counted.weights, counted.vocab_maps) == (1_191_144_704, 1_190_948_864, 32_000 + 163_840)
    assert counted.assumed == "lm_head, d2t and t2d, and leaves out embed_tokens"
    assert (report.findings, report.depth, report.contract) == ([], "config", "v1")


def test_the_count_is_computed_not_looked_up(write):
    report = validate(write("kimi.json", KIMI | {"intermediate_size": 18433}), profile="kimi-k2-instruct")
    assert report.parameters.total == 1_191_144_704 + 3 * 7168
    assert (only(report).rule, only(report).expected, only(report).actual) == ("profile-mismatch", "18432", "18433")


def test_a_pinned_field_that_is_absent_is_named(write):
    config = {key: value for key, value in KIMI.items() if key != "head_dim"}
    assert "head_dim is absent" in only(validate(write("kimi.json", config), profile="kimi-k2-instruct")).message


def test_a_custom_profile_pins_values_and_counts(draft, write):
    profile = {"properties": {"head_dim": {"$ref": "#/$defs/wide"}}, "$defs": {"wide": {"minimum": 32}}}
    assert only(draft.validate(profile=write("p.json", profile))).pointer == "/head_dim"
    assert found(draft.validate(profile=write("p.json", {"x-parameters": {"vocab_maps": 320}}))) == []
    assert found(draft.validate(profile=write("p.json", {"x-parameters": {"weights": 1}}))) == ["parameter-count"]


def test_the_expected_count_is_compared_with_the_stored_tensors(draft):
    total = sum(tensor.numel() for tensor in draft.tensors.values())
    assert found(draft.put("verifier_norm.weight", 25).validate(expect_parameters=total), "error") == [
        "parameter-count"
    ]


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"properties": {"a": {"$ref": "other.json"}}}, "never fetched"),
        ({"$ref": "#/$defs/absent"}, "cannot be resolved"),
        ({"$ref": "#"}, "is circular"),
        ({"properties": 3}, "not a valid JSON Schema"),
        ({"hidden_size": 64}, "does not require any value"),
        ({"x-parameters": 5}, "only have integers"),
        ([], "not a JSON object"),
    ],
)
def test_an_invalid_profile_is_a_usage_error(draft, write, profile, words):
    with pytest.raises(UsageError, match=words):
        draft.validate(profile=write("p.json", profile))


@pytest.mark.parametrize("form", [lambda draft: draft, lambda draft: draft.speculators(), lambda draft: draft.mla()])
def test_a_profile_written_from_one_draft_rejects_a_changed_draft(cli, draft, tmp_path, form):
    profile = tmp_path / "profile.json"
    assert cli("profile", form(draft).save(), "--output", profile)[0] == 0
    assert draft.validate(profile=profile).ok
    assert cli("synth", tmp_path / "made", "--profile", profile)[0] == 0
    assert cli("validate", tmp_path / "made", "--profile", profile)[0] == 0
    draft.config.get("transformer_layer_config", draft.config)["rope_theta"] = 5e5
    failures = draft.set(norm_output=True).validate(profile=profile).failures
    pointers = [finding.pointer.split("/")[-1] for finding in failures]
    assert sorted(pointers) == ["norm_output", "rope_theta"]


def test_a_written_profile_pins_the_count_and_works_with_init(cli, draft, target, tmp_path):
    cli("profile", draft.ids([2, 4, 7]).save(), "--output", tmp_path / "profile.json")
    assert draft.embedding().validate(profile=tmp_path / "profile.json").failures[0].rule == "parameter-count"
    made = json.loads(cli("init", "--target", target, "--like", tmp_path / "profile.json")[1])
    assert (made["draft_vocab_size"], made["eagle_aux_hidden_state_layer_ids"]) == (64, [3, 5, 8])


def test_no_profile_is_written_from_a_broken_draft(cli, draft, tmp_path):
    status, _, err = cli("profile", draft.set(head_dim=8).save(), "--output", tmp_path / "profile.json")
    assert (status, "weights-imply" in err, (tmp_path / "profile.json").exists()) == (1, True, False)


@pytest.mark.parametrize(
    "change",
    [
        {"eagle_aux_hidden_state_layer_ids": [3, 4, 5]},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [3, 4, 5]}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6}},
        {"partial_rotary_factor": 0.5},
        {"logit_scale": 3},
    ],
)
def test_a_written_profile_pins_the_defaults_too(cli, draft, tmp_path, change):
    cli("profile", draft.ids().save(), "--output", profile := tmp_path / "profile.json")
    assert draft.set(use_cache=False, attention_bias=False, bos_token_id=3).validate(profile=profile).ok
    assert {finding.rule for finding in draft.set(**change).validate(profile=profile).failures} == {"profile-mismatch"}


def test_depth_config_passes_if_the_profile_counts_an_embedding_table(cli, draft, tmp_path):
    cli("profile", draft.embedding().save(), "--output", profile := tmp_path / "profile.json")
    assert draft.validate(profile=profile, depth="config").ok
    assert not draft.drop("embed_tokens.weight").validate(profile=profile).ok


@pytest.mark.parametrize("pointer", ["#/title", "#/required", "#/required/0", "#/required/x", "#/title/0/0"])
def test_a_profile_whose_ref_leads_to_no_schema(draft, tmp_path, pointer):
    profile = {"title": "Mine", "required": ["head_dim"], "properties": {"head_dim": {"$ref": pointer}}}
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    with pytest.raises(UsageError, match=r"\$ref"):
        draft.validate(profile=tmp_path / "profile.json")


def test_the_choices_of_a_profile_are_shown_as_json(draft, tmp_path):
    profile = tmp_path / "profile.json"
    profile.write_text('{"properties": {"norm_output": {"enum": [null, false]}}}')
    (failure,) = draft.set(norm_output=True).validate(profile=profile).failures
    assert failure.message.endswith("the value must be one of [null, false].")
