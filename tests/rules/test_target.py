"""The rules that compare a draft with its target."""

import json

import pytest
import torch
from safetensors.torch import save_file

from eagle3_spec import UsageError
from testkit.drafts import IDS, Draft, found, only, validate
from testkit.engine_cases import EMBEDDING, TARGET, YARN, targets_embedding, write_target
from testkit.hub_server import REPO
from tests.io.test_hub import hub  # noqa: F401


def unchanged(draft):
    return draft


# Each case has a rule, a severity, words from the message, changes to the draft and the target's config, and options.
TARGET_CASES = [
    ("target-hidden-size", "error", "hidden_size is 128", unchanged, {"hidden_size": 128}, {}),
    ("target-vocab", "error", "the target's is 300", unchanged, {"vocab_size": 300}, {}),
    ("target-token-ids", "warning", "eos_token_id is 9", lambda d: d.set(eos_token_id=9), {}, {}),
    ("target-token-ids", "note", "bos_token_id is 1", unchanged, {"bos_token_id": 7}, {}),
    ("target-taps", "error", "after layer 41", lambda d: d.ids([1, 5, 40]), {}, {}),
    (
        "target-taps",
        "error",
        "does not work for a target with 5 layers",
        lambda d: d.ids(),
        {"num_hidden_layers": 5},
        {},
    ),
    (
        "taps-ambiguous",
        "warning",
        "after layers [1, 5, 8], but",
        lambda d: d.ids([1, 5, 8], [1, 5, 8]),
        {},
        {},
    ),
    ("target-context", "warning", "2,048", lambda d: d.set(max_position_embeddings=2048), {}, {}),
    ("target-dtype", "warning", "float16", lambda d: d.cast(torch.float16), {}, {}),
    ("target-rope", "warning", "rope_theta is not set", lambda d: d.unset("rope_theta"), {}, {}),
    ("target-rope", "note", "10,000", lambda d: d.set(rope_theta=1e4), {}, {}),
    ("target-embedding", "warning", "randomly initialised", Draft.embedding, {}, {}),
    ("target-quantised", "note", "is quantised", unchanged, {"quantization_config": {"quant_method": "fp8"}}, {}),
    ("target-quantised", "warning", "rotated", unchanged, {"quantization_config": {"method": "QuaRot"}}, {}),
    ("target-attention", "note", "MLA", unchanged, {"kv_lora_rank": 64}, {}),
    ("target-attention", "note", "the target's is 32", unchanged, {"head_dim": 32}, {}),
    (
        "target-vision",
        "warning",
        "after layer 2",
        unchanged,
        {"vision_config": {"deepstack_visual_indexes": [8, 16, 24]}},
        {},
    ),
    (
        "target-context",
        "warning",
        "RoPE scaling covers 1,024",
        lambda d: d.set(rope_scaling=YARN | {"factor": 2.0}),
        {},
        {},
    ),
    ("tensor-parallel", "error", "the target's 2 heads", unchanged, {"num_attention_heads": 2}, {"tp": 4}),
    ("tensor-parallel", "error", "num_attention_heads 4", unchanged, {}, {"tp": 8}),
    ("engine-verdict", "warning", "ignores norm_before_residual", lambda d: d.set(norm_before_residual=True), {}, {}),
    ("engine-verdict", "error", "d2t", lambda d: d.full_vocab(maps=True), {}, {"engines": ["vllm"]}),
]


@pytest.mark.parametrize(("rule", "severity", "words", "change", "target_change", "options"), TARGET_CASES)
def test_one_cause_gives_one_finding(draft, tmp_path, rule, severity, words, change, target_change, options):
    finding = only(change(draft).validate(target=write_target(tmp_path / "target", **target_change), **options))
    assert (finding.rule, finding.severity) == (rule, severity)
    assert words in finding.message


def test_the_target_can_be_a_config_file_with_a_text_config(draft, tmp_path):
    text = {key: value for key, value in TARGET.items() if key not in ("architectures", "torch_dtype")}
    config = {"architectures": ["Llama4ForConditionalGeneration"], "dtype": "bfloat16", "text_config": text}
    (tmp_path / "model.json").write_text(json.dumps(config | {"vision_config": {"hidden_size": 7}}))
    report = draft.validate(target=tmp_path / "model.json")
    assert (report.findings, report.engines["sglang"].verdict) == ([], "ok")


@pytest.mark.parametrize(("tp", "ok"), [(1, True), (2, True), (3, False), (4, True)])
def test_fewer_key_value_heads_than_gpus_are_fine(draft, tp, ok):
    assert draft.validate(tp=tp).ok == ok


def test_a_cast_copy_of_the_targets_embedding_passes(draft, target):
    assert found(targets_embedding(draft).change(EMBEDDING, torch.Tensor.half).validate(target=target)) == [
        "embedding-copy"
    ]


def test_the_embedding_check_is_skipped_without_the_targets_weights(draft, target):
    report = draft.embedding().validate(target=target / "config.json")
    assert "target-embedding" in {skip.rule for skip in report.skipped}
    assert [verdict.verdict for verdict in report.engines.values()] == ["unknown", "ok"]


def test_a_target_on_the_hub_is_sampled_by_byte_range(hub, tmp_path):  # noqa: F811
    table = torch.randn(40_000, 64).bfloat16()
    for file in hub.folder.iterdir():
        file.unlink()
    (hub.folder / "config.json").write_text(json.dumps(TARGET | {"vocab_size": 40_000}))
    shards = {f"language_model.model.{EMBEDDING}": "b.safetensors", "lm_head.weight": "a.safetensors"}
    for name, file in shards.items():
        save_file({name: table}, hub.folder / file)
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    draft = Draft(tmp_path / "own").set(vocab_size=40_000).drop("t2d").put(EMBEDDING, table.flip(0))
    assert found(draft.validate(target=f"hf://{REPO}")) == ["target-embedding"]
    assert hub.sent < 100_000
    assert not any("a.safetensors" in path for path in hub.requests)


@pytest.mark.parametrize(
    ("content", "words"),
    [("{}", "must set"), ("{", "not valid JSON"), (json.dumps({"draft_vocab_size": 1}), "itself a draft")],
)
def test_an_invalid_target_is_a_usage_error(draft, tmp_path, content, words):
    (tmp_path / "target.json").write_text(content)
    with pytest.raises(UsageError, match=words):
        validate(draft.save(), target=tmp_path / "target.json")


def test_a_draft_without_ids_gets_a_note(draft):
    finding = only(draft.set(eagle_config={IDS: None}).validate())
    assert (finding.rule, finding.severity) == ("taps-ambiguous", "note")


@pytest.mark.parametrize(("change", "rules"), [(0.003, ["embedding-copy"]), (0.03, ["target-embedding"])])
def test_an_embedding_may_differ_from_the_targets_only_by_rounding(draft, target, change, rules):
    assert (
        found(targets_embedding(draft).change(EMBEDDING, lambda t: t.float() * (1 + change)).validate(target=target))
        == rules
    )


def test_the_drafts_cache_is_compared_with_the_targets(cli, draft, tmp_path):
    """The draft caches 2 × 4 heads × 16 values of 2 bytes. The target caches 12 layers × 2 × 1 head × 16 values."""
    target = write_target(tmp_path / "target", num_key_value_heads=1)
    config = draft.set(num_key_value_heads=4).save() / "config.json"
    (note,) = (finding for finding in validate(config, target=target).findings if finding.rule == "target-cache")
    assert (note.severity, "256 bytes for each token, which is 33% of the target's 768" in note.message) == (
        "note",
        True,
    )
    assert "256 bytes/token, 33% of the target's 768" in cli("inspect", config, "--target", target)[1]
    assert "target-cache" not in found(validate(draft.set(num_key_value_heads=2).save() / "config.json", target=target))


def test_a_copy_of_the_targets_embedding_gets_a_note(cli, draft, target, tmp_path):
    folder = targets_embedding(draft).save()
    (note,) = (finding for finding in validate(folder, target=target).findings if finding.rule == "embedding-copy")
    assert (note.severity, "--drop-embedding" in note.hint, "32.77 kB" in note.message) == ("note", True, True)
    assert (
        "a copy of the target's, which `eagle3-spec fix --drop-embedding` removes"
        in cli("inspect", folder, "--target", target)[1]
    )
    assert cli("fix", folder, tmp_path / "small", "--target", target, "--drop-embedding")[0] == 0
    assert "embedding-copy" in validate(tmp_path / "small", target=target).passed
    assert "embedding-copy" not in found(draft.put("embed_tokens.weight", 256, 64).validate(target=target))
    trained = targets_embedding(draft).speculators(norm_before_residual=False).set(embed_requires_grad=True)
    assert "embedding-copy" not in found(trained.validate(target=target))
