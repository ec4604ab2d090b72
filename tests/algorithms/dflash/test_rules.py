"""Each fault in a DFlash or DSpark draft gets the rule that names its cause, and a valid draft gets no error."""

import pytest
import torch

from eagle3_spec.algorithms.dflash.rules import RULES
from eagle3_spec.spec.paths import ABSENT
from testkit.block_drafts import CONFIGS, HEADS, BlockDraft
from testkit.drafts import found, validate

DFLASH = BlockDraft.of("specforge-dflash")
DSPARK = BlockDraft.of("specforge-dspark", HEADS)
SPECULATORS = BlockDraft.of("speculators-dflash")
IDS = "dflash_config.target_layer_ids"
MASK = "dflash_config.mask_token_id"
DOWN = "layers.1.mlp.down_proj.weight"
CONFIDENCE = ("confidence_head.proj.weight", "confidence_head.proj.bias")


def with_zero_rows(draft, name):
    """Zero the second half of a matrix, as if one of two shards had not been gathered."""
    first, second = draft.tensors[name].chunk(2)
    return draft.with_tensors({name: torch.cat([first, 0 * second])})


ERRORS = [
    ("mask-token", DFLASH.edited({MASK: ABSENT})),
    ("mask-token", DFLASH.edited({MASK: 256})),
    ("mask-token", SPECULATORS.edited({"mask_token_id": None})),
    ("config-field", DFLASH.edited({MASK: -1})),
    ("config-field", DFLASH.edited({"block_size": "16"})),
    ("block-size", DFLASH.edited({"block_size": ABSENT})),
    ("block-size", DFLASH.edited({"block_size": 1})),
    ("layer-ids", DFLASH.edited({IDS: [1, 5, 5]})),
    ("config-conflict", DFLASH.edited({"eagle_aux_hidden_state_layer_ids": [1, 5, 9]})),
    ("config-conflict", DFLASH.edited({"mask_token_id": 7})),
    ("config-conflict", DFLASH.edited({"dflash_config.block_size": 8})),
    ("config-conflict", DFLASH.edited({"is_causal": False, "dflash_config.causal": True})),
    ("config-conflict", DFLASH.edited({"dflash_config.backbone_rotary_base": 5e6})),
    ("dspark-heads", BlockDraft.of("deepspec-dspark", {"markov_rank": 0})),
    ("tensor-name", DSPARK.prefixed("logit_head.", only="_head.")),
    ("tensor-missing", DFLASH.with_tensors({"hidden_norm.weight": ABSENT})),
    ("tensor-missing", DFLASH.with_tensors({"layers.0.self_attn.k_norm.weight": ABSENT})),
    ("tensor-missing", DSPARK.with_tensors({"markov_head.markov_w2.weight": ABSENT})),
    ("flag-mismatch", DSPARK.with_tensors(dict.fromkeys(CONFIDENCE, ABSENT))),
    ("tensor-shape", DFLASH.edited({IDS: [1, 5]})),
    ("tensor-shape", DFLASH.with_tensors({"layers.0.self_attn.q_proj.weight": (64, 128)})),
    ("weights-imply", DFLASH.edited({"intermediate_size": 128})),
    ("map-missing", BlockDraft.of("speculators-dspark", {"draft_vocab_size": 64}).with_tensors({"d2t": ABSENT})),
    ("non-finite", DFLASH.with_tensors({DOWN: torch.full((64, 96), torch.nan).bfloat16()})),
    ("zero-stretch", with_zero_rows(DSPARK, "markov_head.markov_w1.weight")),
    ("zero-stretch", with_zero_rows(DSPARK, "markov_head.markov_w2.weight")),
    ("zero-stretch", with_zero_rows(DFLASH, "fc.weight")),
    ("block-size", SPECULATORS.edited({"block_size": ABSENT})),
    ("architecture", DFLASH.edited({"architectures": ["LlamaForCausalLMEagle3"]})),
    ("rope-conflict", DFLASH.edited({"rope_theta": 1e6})),
]
WARNINGS = [
    ("layer-ids", BlockDraft.of("specforge-dflash", {IDS: [1, 9]}).edited({IDS: ABSENT})),
    ("block-options", DFLASH.edited({"dflash_config.shift_label": True})),
    ("block-size", SPECULATORS.edited({"speculators_config.proposal_methods": [{"speculative_tokens": 6}]})),
    ("target-layer-count", DFLASH.edited({"num_target_layers": 36})),
    ("last-layer-tap", DFLASH.edited({IDS: [1, 5, 11]})),
]
VARIANTS = [
    ("a DFlash2 draft", DFLASH.edited({"architectures": ["DFlash2DraftModel"]})),
    ("a DFlash2 draft", DFLASH.with_tensors({"layers.0.attention_conv.weight": (64, 4)})),
    ("a Domino draft", DFLASH.edited({"dflash_config.projector_type": "domino"})),
    ("multi-head latent attention", DSPARK.edited({"dflash_config.attention_mode": "mla"})),
    ("mixture-of-experts", DFLASH.with_tensors({"layers.0.mlp.experts.0.up_proj.weight": (96, 64)})),
    ("attention sinks", DFLASH.edited({"dflash_config.attention_sink_bias": True})),
    ("the class LagunaDFlashModel", DFLASH.edited({"architectures": ["LagunaDFlashModel"]})),
]


@pytest.mark.parametrize("trainer_format", CONFIGS)
def test_each_trainers_usual_draft_passes(tmp_path, trainer_format):
    report = validate(BlockDraft.of(trainer_format).save(tmp_path), depth="forward")
    assert (report.ok, report.algorithm) == (True, trainer_format.split("-")[1])


@pytest.mark.parametrize(("rule", "draft"), ERRORS)
def test_a_fault_gets_one_error_that_names_its_cause(tmp_path, rule, draft):
    assert set(found(validate(draft.save(tmp_path), depth="forward"), "error")) == {rule}


@pytest.mark.parametrize(("rule", "draft"), WARNINGS)
def test_a_doubtful_setting_gets_a_warning(tmp_path, target, rule, draft):
    assert rule in found(validate(draft.save(tmp_path), target=target), "warning")
    assert rule not in found(validate(DFLASH.save(tmp_path), target=target))


def test_every_rule_has_a_case():
    tested_elsewhere = {"contract-version", "trained-block"}
    assert {rule.slug for rule in RULES} - {rule for rule, _ in ERRORS + WARNINGS} == tested_elsewhere


def test_a_contract_requires_an_eagle3_draft(tmp_path):
    assert found(validate(DFLASH.save(tmp_path), contract="v2"), "error") == ["contract-version"]


def test_a_layer_id_past_the_target_fails(tmp_path, target):
    report = validate(DFLASH.edited({IDS: [1, 5, 12]}).save(tmp_path), target=target)
    assert (report.ok, {verdict.verdict for verdict in report.engines.values()}) == (False, {"fails"})


@pytest.mark.parametrize(("words", "draft"), VARIANTS)
def test_a_variant_is_named_and_gets_exit_3_and_no_verdict(tmp_path, target, cli, words, draft):
    report = validate(draft.save(tmp_path), target=target)
    assert words in report.incomplete
    assert (found(report, "error"), {verdict.verdict for verdict in report.engines.values()}) == ([], {"unknown"})
    assert cli("validate", tmp_path, "--target", target)[0] == 3


def test_a_draft_with_its_own_mask_embedding_is_not_checked(tmp_path):
    torch.save({"mask_token_id": 255, "embedding": torch.ones(64)}, DFLASH.save(tmp_path) / "mask_embedding.pt")
    assert "mask_embedding.pt" in validate(tmp_path).incomplete


@pytest.mark.parametrize(
    ("file", "algorithm"),
    [
        ("not-eagle3/dflash-qwen3-8b.json", "dflash"),
        ("not-eagle3/dspark-qwen3-8b.json", "dspark"),
        ("not-eagle3/redhat-kimi-k3-speculator-dspark.json", "dspark"),
        ("block-drafts/deepseek-dspark-qwen3-8b-block7.json", "dspark"),
    ],
)
def test_a_published_config_passes(reference_data, file, algorithm):
    report = validate(reference_data / "corpus" / file)
    assert (report.ok, report.algorithm) == (True, algorithm)
