"""`fix` writes a copy that computes the same as the trained draft in every engine, or else refuses."""

import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle3_spec.cli import main
from eagle3_spec.runtime import load_draft
from testkit.drafts import IDS, KEPT, Draft, Q, validate
from testkit.engine_cases import CASES, HEAD, YARN, write_target


def contents(folder):
    """Return the bytes of every file in a folder, by relative path."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def draft_outputs(folder):
    """Run the draft on fixed random inputs, and return its logits, its hidden state and the tokens that it proposes."""
    model = load_draft(folder)
    generator = torch.Generator().manual_seed(0)
    logits, state = model(*(torch.randn(1, 9, width, generator=generator) for width in (64, model.spec.input_width)))
    return logits, state, model.target_ids(logits.argmax(-1))


# Valid drafts that each compute something different.
VARIANTS = {
    "wide heads": lambda d: d.head_dim(32),
    "full vocabulary": lambda d: d.full_vocab(maps=True),
    "two layers": lambda d: d.second_layer(["hidden_norm"]),
    "fc_norm": lambda d: d.set(use_aux_norm=True).fc_norms(("aux_norm_low", "aux_norm_mid", "aux_norm_high")),
    "yarn": lambda d: d.set(rope_scaling=YARN),
    "norm_output": lambda d: d.set(norm_output=True),
    "taps": lambda d: d.ids([0, 3, 7]),
}
# Ways to store the same draft wrongly or unusually. `fix` must cope with any combination of them.
FIXABLE_ERRORS = {
    "absolute ids": lambda d: d.change("d2t", lambda t: t + torch.arange(len(t))),
    "float d2t": lambda d: d.change("d2t", torch.Tensor.float),
    "no head_dim": lambda d: d.unset("head_dim"),
    "no draft_vocab_size": lambda d: d.unset("draft_vocab_size"),
    "tied": lambda d: d.set(tie_word_embeddings=True),
    "class": lambda d: d.set(architectures=["Eagle3LlamaForCausalLM"]),
    "rope_parameters": lambda d: d.set(
        rope_parameters=d.config.pop("rope_scaling", {}) | {"rope_theta": d.config.pop("rope_theta")}
    ),
    "numbers": lambda d: d.set(vocab_size=256.0, hidden_size="64"),
    "layer names": lambda d: d.replace("midlayer", "layers.0"),
    "prefix": lambda d: d.prefix("module."),
    "bin": Draft.as_bin,
    "byte order mark": lambda d: d.rewrite("config.json", lambda raw: b"\xef\xbb\xbf" + raw),
}


@given(st.sets(st.sampled_from(list(VARIANTS))), st.sets(st.sampled_from(list(FIXABLE_ERRORS))))
def test_the_copy_computes_the_same_and_a_second_fix_changes_nothing(target, variants, errors):
    with tempfile.TemporaryDirectory() as scratch:
        draft = Draft(Path(scratch, "draft"))
        once = Path(scratch, "once")
        twice = Path(scratch, "twice")
        for name in sorted(variants, key=list(VARIANTS).index):
            VARIANTS[name](draft)
        if {"wide heads", "two layers"} <= variants:
            draft.put("layers.1.self_attn.o_proj.weight", 64, 128)
            for letter, rows in zip("qkv", (128, 64, 64), strict=True):
                draft.put(f"layers.1.self_attn.{letter}_proj.weight", rows, 64)
        expected = draft_outputs(draft.save())
        for name in sorted(errors, key=list(FIXABLE_ERRORS).index):
            FIXABLE_ERRORS[name](draft)
        before = contents(draft.save())
        assert main(["fix", str(draft.folder), str(once), "--target", str(target)]) == 0
        assert main(["fix", str(once), str(twice), "--target", str(target)]) == 0
        torch.testing.assert_close(draft_outputs(once), expected, atol=1e-6, rtol=0)
        report = validate(once, target=target, engines=["sglang", "vllm"])
        assert report.ok
        assert report.engines["vllm"].taps == ([1, 4, 8] if "taps" in variants else [2, 6, 9])
        assert (contents(twice), contents(draft.folder)) == (contents(once), before)


# The cases that `fix` must refuse. It must fix every other case.
REFUSED = re.compile(
    # Something is lost, damaged or unsafe.
    "missing_(?!t2d)|nan_weights|ungathered|truncated_file|d2t_(zeros|short)|shard_missing|stray_file_sorts|index_|name_twice"
    "|foreign_pickle|target_norm_kept|qkv_width_H|fc_width_2H|lm_head_rows_fewer"
    # The config contradicts itself, the weights or the target, or leaves a value open.
    "|.*_config_(more|fewer|larger|smaller)|.*_no_flag|attn_bias_flag_no|fc_bias$|vocab_size_mismatch|.*_conflict"
    "|aux_(count|id_out|ids_both_same)|ids_empty$|rope_theta_(absent|null)|rope_.*_without_|.*_size_absent"
    "|model_type_absent|hidden_act_gelu|layer_types_too_long|initializer_range_above|no_positions|sliding_without"
    "|ids_negative|t2d_unfilled|qwen_window_off|fp8_one_matrix"
    # One of the engines cannot serve the draft with any config.
    "|embed_own|speculators_format|norm_before_residual|attn_bias_with_flag|mlp_bias|fc_bias_with_flag|qwen3_class"
    "|qk_norms_in|heads_do_not_divide$|model_type_deepseek_v3|last_tap|one_aux_state|rope_dynamic|rope_yarn_attention"
    "|mla_(without|window|bias|fp8)|fp8_fc_too|llama4_narrower|logit_scale"
    "|fp8_head_too|int8_(fc|head)|int4_one|nvfp4_(fc_too|head_not)|deepspec"
)


@pytest.mark.parametrize("name", CASES)
def test_each_engine_case_is_fixed_correctly_or_refused(tmp_path, target, cli, name):
    case = CASES[name]
    out = tmp_path / "out"
    expected_status = 1 if REFUSED.match(name) else 0
    if name == "extra_tensor":  # an unsupported variant
        expected_status = 3
    status, _, err = cli("fix", case.write(tmp_path / "draft"), out, "--target", target)
    assert (status, out.exists()) == (expected_status, expected_status == 0), err
    if status == 0 and "no_head" not in name:
        torch.testing.assert_close(
            draft_outputs(out), draft_outputs(case.as_trained(tmp_path / "sound").save()), atol=1e-6, rtol=0
        )
        assert [verdict.taps for verdict in validate(out, target=target).engines.values()] == [list(case.taps)] * 2


@pytest.mark.parametrize(
    ("architecture", "taps", "nested"),
    [
        ("LlamaForCausalLM", [3, 7, 10], [2, 6, 9]),
        ("DeepseekV3ForCausalLM", [3, 7, 10], [3, 7, 10]),
        ("DeepseekV3ForCausalLM", [2, 7, 10], [1, 6, 9]),
    ],
)
@pytest.mark.parametrize("trainer_keys", [{}, {"use_last_layernorm": True}])
def test_taps_are_written_in_each_engines_numbering(draft, tmp_path, cli, architecture, taps, nested, trainer_keys):
    flags = ("--target", write_target(tmp_path / "target", architectures=[architecture]))
    draft.set(eagle_config={IDS: [4, 5, 6]} | trainer_keys, **{IDS: [1, 2, 3]}).save()
    assert cli("fix", draft.folder, tmp_path / "out", *flags, "--taps", ",".join(map(str, taps)))[0] == 0
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config[IDS], config["eagle_config"][IDS]) == (taps, nested)
    assert "nothing needed changing" in cli("fix", tmp_path / "out", tmp_path / "again", *flags)[1]


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        (lambda d: d.set(norm_before_residual=True), [], "would still not"),
        (lambda d: d.drop(Q), [], "is missing"),
        (lambda d: d.ids([1, 5, 8], [1, 5, 8]), [], "--taps"),
        (lambda d: d.ids([2, 6, 9]), [], "equal the default taps"),
        (lambda d: d.set(aux_hidden_states_layer_ids=[8, 5, 1]).ids(), [], "ascending order"),
        (lambda d: d, ["--taps=2,6"], "reads 3 aux hidden states"),
        (lambda d: d, ["--taps=0,6,9"], "cannot be configured to read"),
        (lambda d: d.set(rope_parameters={"rope_theta": 5.0}), [], "rope_parameters"),
        (lambda d: d.unset("rope_theta"), [], "do not show whether the draft was trained with the default 10000"),
        (lambda d: d.set(num_key_value_heads=4), [], "weights imply"),
        (lambda d: d.replace("gate_proj", "w1"), [], "if it is that tensor"),
        (lambda d: d.extra_file("old.safetensors"), [], "repeats"),
        (lambda d: d.put("verifier_norm.weight", 2), [], "unexpected tensor verifier_norm.weight"),
        (lambda d: d.poke(HEAD, (0, 0), torch.nan), ["--dry-run"], "NaN"),
        (lambda d: d.set(vocab_size=256).put("d2t", (KEPT - torch.arange(64)) + 0.5), [], "whole numbers"),
    ],
)
def test_fix_refuses_instead_of_guessing(draft, tmp_path, target, cli, change, flags, reason):
    status, _, err = cli("fix", change(draft).save(), tmp_path / "out", "--target", target, *flags)
    assert status == 1
    assert reason in err
    assert list(tmp_path.iterdir()) == [draft.folder]


def test_a_draft_that_only_vllm_can_serve_is_fixed_only_for_vllm(draft, tmp_path, target, cli):
    expected = draft_outputs(draft.speculators(norm_before_residual=True).save())
    assert cli("fix", draft.folder, tmp_path / "out", "--target", target, "--engine=vllm")[0] == 0
    torch.testing.assert_close(draft_outputs(tmp_path / "out"), expected)
    assert cli("fix", draft.folder, tmp_path / "both", "--target", target)[0] == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.ids().unset("rope_theta").set(architectures=["LlamaForCausalLM"]),
        lambda d: d.speculators(rms_norm_eps=0.1, tie_word_embeddings=True, rope_parameters={"rope_theta": 5.0}),
        lambda d: d.set(norm_output=True, norm_before_residual=True).speculators(),
        lambda d: d.ids().set(target_layer_ids=[0, 3, 7]),
    ],
)
def test_settings_that_the_old_trainer_format_implied_are_kept(draft, tmp_path, target, cli, change):
    expected = draft_outputs(change(draft).save())
    assert cli("fix", draft.folder, tmp_path / "out", "--target", target)[0] == 0
    torch.testing.assert_close(draft_outputs(tmp_path / "out"), expected)
    assert validate(tmp_path / "out", target=target, engines=["sglang", "vllm"]).ok
    assert "nothing needed changing" in cli("fix", tmp_path / "out", tmp_path / "again", "--target", target)[1]


@pytest.mark.parametrize(
    ("change", "taps"),
    [(lambda d: d.ids().put("fc.weight", 64, 256), "2,4,6,9"), (lambda d: d.ids([1, 3, 5, 8], [2, 6]), "2,6,9")],
)
def test_requested_taps_replace_a_list_of_the_wrong_length(draft, tmp_path, target, cli, change, taps):
    assert cli("fix", change(draft).save(), tmp_path / "out", "--target", target, "--taps", taps)[0] == 0
    assert validate(tmp_path / "out", target=target).engines["sglang"].taps == json.loads(f"[{taps}]")


@pytest.mark.parametrize(("offset", "status"), [(100, 0), (301, 1)])
def test_a_bfloat16_map_is_refused_if_it_may_have_been_rounded(draft, tmp_path, cli, offset, status):
    """bfloat16 holds every integer up to 256, and rounds 301 to 300."""
    draft.set(vocab_size=512).drop("t2d").put("d2t", torch.full((64,), offset).bfloat16())
    result, _, err = cli("fix", draft.save(), tmp_path / "out")
    assert result == status
    assert ("may have rounded" in err) == bool(status)
