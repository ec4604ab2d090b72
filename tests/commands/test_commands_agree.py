"""Findings, verdicts, `launch` and `fix` give one answer."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

from eagle3_spec import CannotCheckError, InvalidCheckpointError, fix_checkpoint, launch_command
from testkit.drafts import DOWN, GATE, IDS, KEPT, OUT, UP, Draft, K, Q, V, found, only, validate
from testkit.engine_cases import CASES, ENGINES, HEAD, YARN, foreign_pickle, repeat_a_name, write_target
from tests.rules.test_rules import CASES as RULE_CASES


def verdicts(report):
    return {key: item.verdict for key, item in report.engines.items()}


def try_fix(folder, out, target, engines=(), **options):
    try:
        return fix_checkpoint(folder, out, target, engines, **options)
    except (InvalidCheckpointError, CannotCheckError):
        return None


def six_heads(draft):
    """Over three GPUs, everything splits but the vocabularies. vLLM pads them to a multiple of 64, SGLang further."""
    draft.put(Q, 96, 128).put(K, 48, 128).put(V, 48, 128).put(OUT, 64, 96)
    return draft.set(model_type="qwen2", num_attention_heads=6, num_key_value_heads=3)


@pytest.mark.parametrize(("named", "ok"), [([], False), (["sglang"], True), (["vllm"], False)])
def test_only_vllm_cannot_split_the_vocabulary(draft, tmp_path, named, ok):
    target = write_target(tmp_path / "target", num_attention_heads=6)
    report = six_heads(draft).validate(target=target, tp=3, engines=named)
    assert verdicts(report) == {"sglang": "ok", "vllm": "fails"}
    assert report.ok == ok
    assert ok or report.findings[0].message == "vLLM cannot split vocab_size 256 and draft_vocab_size 64 over 3 GPUs."


def test_each_engine_is_told_its_own_uneven_sizes_and_fix_is_not_advised(draft, target):
    report = six_heads(draft).ids([0, 3, 7]).validate(target=target, tp=3, engines=["sglang", "vllm"])
    assert report.findings[0].message.startswith("SGLang cannot split the target's 4 heads over 3 GPUs. vLLM cannot")
    assert not any(map(advice, report.findings))


@pytest.mark.parametrize(
    ("change", "rule", "expected"),
    [
        (lambda d: d.set(eagle_config={IDS: []}), "aux-ids", ["fails", "ok"]),
        (lambda d: d.rewrite("model.safetensors", repeat_a_name), "file-corrupt", ["ok", "ok"]),
        (lambda d: d.set(rope_scaling={"factor": 8.0}), "rope-settings", ["degrades", "degrades"]),
        (lambda d: d.then(foreign_pickle), "unsafe-pickle", ["ok", "ok"]),
        (lambda d: d.then(foreign_pickle).remove("model.safetensors"), "unsafe-pickle", ["fails", "fails"]),
        (lambda d: d.as_bin(pickle_protocol=4), "file-corrupt", ["fails", "fails"]),
        (lambda d: d.set(deep=json.loads("[" * 70 + "]" * 70)), "limit-exceeded", ["unknown", "unknown"]),
    ],
)
def test_the_verdicts_agree_with_the_finding_beside_them(draft, target, change, rule, expected):
    report = change(draft).validate(target=target)
    assert next(slug for slug in found(report) if slug != "engine-verdict") == rule
    assert list(verdicts(report).values()) == expected


def test_a_name_that_the_header_repeats_does_not_hide_the_values(draft, target):
    report = draft.poke(Q, (0, 0), torch.nan).rewrite("model.safetensors", repeat_a_name).validate(target=target)
    assert found(report) == ["file-corrupt", "non-finite"]
    assert set(verdicts(report).values()) == {"degrades"}


def test_launch_follows_the_verdict_and_tells_of_the_error(draft, target):
    report = draft.set(dtype="bfloat16", torch_dtype="float16").validate(target=target)
    assert (found(report), verdicts(report)["vllm"]) == (["config-conflict"], "ok")
    launch = launch_command(draft.folder, target, "vllm")
    assert launch.command
    assert report.findings[0].message in launch.notes[0]


def test_a_draft_with_an_error_and_no_decided_verdict_gets_no_command(draft, tmp_path):
    target = write_target(tmp_path / "target", vocab_size=300)
    assert verdicts(draft.validate(target=target))["vllm"] == "unknown"
    assert launch_command(draft.folder, target, "vllm").command is None


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.set(architectures=["Eagle3Qwen3ForCausalLM"], model_type="qwen3").qk_norms(),
        lambda d: d.set(model_type="qwen3").qk_norms(),
        lambda d: d.set(architectures=["LlamaForCausalLMEagle3MoE"]).replace("mlp.", "mlp.experts.0."),
        lambda d: d.replace("mlp.", "mlp.experts.0."),
        lambda d: d.put("mask_hidden", 1, 1, 192),
        lambda d: d.set(parallel_drafting=True),
        lambda d: d.set(is_causal=False),
        lambda d: d.set(rope_is_neox_style=False),
        lambda d: d.set(eagle_config={IDS: [1, 5, 8], "parallel_draft_step": 2}),
        lambda d: d.set(eagle_config={IDS: [1, 5, 8], "eh_proj_before_attn": True}),
        lambda d: d.drop(HEAD).put("lm_head.down.weight", 8, 64).put("lm_head.up.weight", 64, 8),
        lambda d: d.mla().set(kv_lora_rank=20, model_type="llama"),
        lambda d: d.set(architectures=["SomethingNewEagle3"]),
    ],
)
def test_v1_refuses_what_it_does_not_list(draft, change):
    report = change(draft).validate(contract="v1")
    assert set(found(report, "error")) == {"contract-version"}
    assert report.contract == "v2"


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.set(architectures=["Eagle3LlamaForCausalLM"]),
        lambda d: d.set(architectures=["LlamaForCausalLM"]),
        lambda d: d.set(model_type="qwen3"),
        lambda d: d.set(attention_bias=True, mlp_bias=True).biases(Q, K, V, OUT, GATE, UP, DOWN),
        lambda d: d.set(eagle_config={IDS: [1, 5, 8], "parallel_draft_step": 1}, num_experts=128),
        Draft.fp8,
    ],
)
def test_v1_allows_the_classic_forms(draft, change):
    report = change(draft).validate(contract="v1")
    assert (report.ok, report.contract) == (True, "v1")


@pytest.mark.parametrize("taps", [None, [2, 6, 9]])
def test_fix_leaves_a_draft_that_the_engines_serve_as_it_is(draft, target, tmp_path, taps):
    result = fix_checkpoint(draft.replace("midlayer", "layers.0").save(), tmp_path / "out", target, taps=taps)
    assert (result.changes, result.report.contract) == ([], "v1")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "out" / name).read_bytes() == (draft.folder / name).read_bytes()


@pytest.mark.parametrize("engine", ["sglang", "tensorrt-llm"])
def test_fix_leaves_ids_with_two_readings_alone(draft, target, tmp_path, engine):
    result = fix_checkpoint(draft.ids([0, 1, 2], [1, 4, 8]).save(), tmp_path / "out", target, [engine])
    assert (result.changes, found(result.report)) == ([], ["taps-ambiguous"])
    with pytest.raises(InvalidCheckpointError, match="--taps"):
        fix_checkpoint(draft.folder, tmp_path / "other", target, ["vllm"])


@pytest.mark.parametrize("marks", [{}, {"_torchspec_version": "1"}, {"eagle_config": {"use_last_layernorm": True}}])
def test_angelslim_ids_count_in_any_dialect(draft, target, tmp_path, marks):
    folder = draft.ids().set(aux_hidden_states_layer_ids=[0, 3, 7], **marks).save()
    assert set(verdicts(validate(folder, target=target)).values()) == {"degrades"}
    fix_checkpoint(folder, tmp_path / "out", target, taps=[2, 5, 8])
    assert json.loads((tmp_path / "out" / "config.json").read_text())["aux_hidden_states_layer_ids"] == [1, 4, 7]


def test_stated_taps_correct_the_count_even_if_they_are_the_presumed_ones(draft, target, tmp_path):
    result = fix_checkpoint(draft.set(num_aux_hidden_states=4).save(), tmp_path / "out", target, taps=[2, 6, 9])
    assert result.changes[0].startswith("num_aux_hidden_states: 4 → 3")


def test_fix_is_advised_for_the_one_engine_that_can_serve_the_draft(draft):
    draft.set(architectures=["Eagle3Qwen3ForCausalLM"], model_type="qwen3").qk_norms().put("d2t", KEPT.clone())
    assert advice(only(draft.validate())) == ("vllm", False)


@pytest.mark.parametrize(
    ("change", "indifferent", "needy", "words"),
    [
        (lambda d: d.ids([0, 3, 7]), "sglang", "vllm", "fits v2 instead of v1"),
        (lambda d: d.ids(top=[1, 4, 8]), "vllm", "sglang", "makes SGLang read the target after"),
        (lambda d: d.set(tie_word_embeddings=True), "vllm", "sglang", "tie_word_embeddings: true → false"),
        (lambda d: d.full_vocab(maps=True), "sglang", "vllm", "d2t and t2d removed"),
        (lambda d: d.speculators(norm_before_residual=False), "vllm", "sglang", "speculators config → standard config"),
        (lambda d: d.replace("midlayer", "layers.0"), "sglang", "sglang@0.5.4", "renamed"),
        (lambda d: d.unset("rope_theta").set(rope_parameters={"rope_theta": 1e6}), "vllm", "vllm@0.11.0", "rope_theta"),
    ],
)
def test_fix_changes_only_what_a_named_engine_needs(draft, target, tmp_path, change, indifferent, needy, words):
    folder = change(draft).save()
    assert fix_checkpoint(folder, tmp_path / "same", target, [indifferent]).changes == []
    assert words in str(fix_checkpoint(folder, tmp_path / "changed", target, [needy]))


@pytest.mark.parametrize(
    ("family", "change", "rule"),
    [
        ("tensors", lambda d: d.put(DOWN, 96, 64), "tensor-shape"),
        ("tensors", lambda d: d.change(Q, lambda t: t.to(torch.int8)), "tensor-dtype"),
        ("tensors", lambda d: d.drop("d2t"), "map-missing"),
        ("config", lambda d: d.set(rms_norm_eps=-1), "config-field"),
        ("config", lambda d: d.set(rope_parameters={"rope_theta": 5.0}), "rope-conflict"),
        ("config", lambda d: d.rewrite("config.json", lambda raw: b"// x\n" + raw), "config-syntax"),
        ("config", lambda d: d.set(intermediate_size=128), "weights-imply"),
        ("config", lambda d: d.set(fc_norm=True), "flag-mismatch"),
        ("rope", lambda d: d.set(rope_theta="1000000.0"), "config-field"),
        ("rope", lambda d: d.set(rope_theta=-1), "config-field"),
        ("quantisation", lambda d: d.set(quantization_config="fp8"), "config-field"),
        ("vocab", lambda d: d.set(draft_vocab_size=48), "weights-imply"),
        ("values", lambda d: d.fp8().poke(f"{Q}_scale", ..., -1), "scale-values"),
        (
            "vocab",
            lambda d: d.set(draft_vocab_size=300).put(HEAD, 300, 64).put("d2t", KEPT.repeat(5)[:300]),
            "draft-vocab-size",
        ),
        (
            "files",
            lambda d: d.as_bin().rewrite("pytorch_model.bin", lambda raw: raw[:9000] + bytes(9) + raw[9009:]),
            "file-checksum",
        ),
    ],
)
def test_a_selected_family_covers_what_its_name_says(draft, family, change, rule):
    assert found(change(draft).validate(select=[family]), "error") == [rule]
    # Ignoring it hides only the rules that are listed under it.
    assert rule in found(draft.validate(ignore=[family]))


def test_a_selected_family_leaves_other_keys_alone(draft):
    assert found(draft.set(rms_norm_eps=-1, rope_theta=-1).validate(select=["rope"])) == ["config-field"]


def test_an_option_does_not_select_a_rule_whose_family_is_ignored(draft):
    assert draft.validate(select=["config"], ignore=["parameters"], expect_parameters=1).ok


def test_a_target_selects_its_own_checks(draft, tmp_path):
    report = draft.validate(select=["config"], target=write_target(tmp_path / "target", hidden_size=128))
    assert found(report, "error") == ["target-hidden-size"]


def test_the_engines_family_alone_never_passes_a_broken_draft(draft, target):
    assert not draft.drop(Q).validate(select=["engines"], target=target, tp=2).ok


def advice(finding):
    """The engines and the taps with which the finding's hint says to run fix. None if it does not mention fix."""
    command = r"`eagle3-spec fix DRAFT COPY(?: --target TARGET)?(?: --engine ([^\s`]+))?( --taps)?"
    if not (match := re.search(command, finding.hint)):
        # Only the user knows whether an embedding table was trained, so that advice has a condition.
        assert not re.search("`(eagle3-spec )?fix(?! --drop-embedding)", finding.hint)
        return None
    return match[1] or (), bool(match[2])


def assert_fix_is_advised_exactly_where_it_works(folder, out, target, engines=()):
    for finding in validate(folder, target=target, engines=engines).findings:
        named, needs_taps = advice(finding) or ([finding.engine] if finding.engine else engines, False)
        attempts = [[2, 6, 9], [2, 6], [2, 4, 6, 9], [8]] if needs_taps else [None]
        result = next(filter(None, (try_fix(folder, out, target, named, taps=taps) for taps in attempts)), None)
        shutil.rmtree(out, ignore_errors=True)
        if finding.rule == "engine-verdict":
            is_fixed = result and not launch_command(folder, target, finding.engine).command
        else:
            is_fixed = result and finding.rule not in found(result.report, "error") + found(result.report, "warning")
        assert finding.severity == "note" or bool(is_fixed) == (advice(finding) is not None), finding


@pytest.mark.parametrize("change", [pytest.param(case.values[3], id=case.id) for case in RULE_CASES])
def test_fix_is_advised_for_a_rule_exactly_where_it_works(draft, tmp_path, target, change):
    change(draft)
    assert_fix_is_advised_exactly_where_it_works(draft.save(), tmp_path / "out", target)


@pytest.mark.parametrize("change", [lambda d: d.put("d2t", KEPT.clone()), lambda d: d.prefix("module.")])
def test_a_fixable_fault_names_fix_unless_another_makes_it_refuse(draft, change):
    assert advice(only(change(draft).validate())) == ((), False)
    findings = draft.poke(next(iter(draft.tensors)), 0, torch.nan).validate().findings
    assert [advice(finding) for finding in findings] == [None, None]


def test_fix_is_not_advised_for_a_lost_map(draft, target):
    lost = draft.ids().drop("d2t", "t2d").validate(target=target, engines=["vllm"])
    assert "engine-verdict" in found(lost)
    assert not any(map(advice, lost.findings))


SETTINGS = [
    {"norm_output": True},
    {"norm_before_residual": True},
    {"tie_word_embeddings": True},
    {"max_position_embeddings": 2048},
    {"torch_dtype": "float16"},
    {"dtype": "bfloat16"},
    {"use_sliding_window": True, "sliding_window": 64},
    {"rope_scaling": YARN},
    {"target_hidden_size": None},
    {"architectures": ["Eagle3LlamaForCausalLM"]},
    {"architectures": ["LlamaForCausalLM"]},
    {"eagle_config": {IDS: [0, 3, 7]}},
    {"eagle_config": {IDS: [2, 6, 9], "use_last_layernorm": True}},
    {IDS: [3, 7, 10]},
    {"rms_norm_eps": "1e-05"},
    {"num_aux_hidden_states": 4},
]
TARGETS = [
    {},
    {"architectures": ["DeepseekV3ForCausalLM"]},
    {"architectures": ["NewForCausalLM"]},
    {"vocab_size": 300},
    {"num_attention_heads": 6, "quantization_config": {"quant_method": "fp8"}},
]


@st.composite
def drafts_and_targets(draw):
    """A function that writes one of the engine cases, with further settings, and a target."""
    case, extras = CASES[draw(st.sampled_from(list(CASES)))], draw(st.lists(st.sampled_from(SETTINGS), max_size=2))
    target_change, wide = draw(st.sampled_from(TARGETS[:1] * 3 + TARGETS)), draw(st.sampled_from([False] * 5 + [True]))

    def write(scratch):
        draft = six_heads(Draft(Path(scratch, "draft"))) if wide else case.then(case.as_trained(Path(scratch, "draft")))
        for extra in extras:
            draft.set(**extra)
        return draft.save(), write_target(Path(scratch, "target"), **target_change)

    note(repr((next(name for name in CASES if CASES[name] is case), extras, target_change, wide)))
    return write


NAMED = st.lists(st.sampled_from(list(ENGINES)), unique=True, max_size=3)
SIZES = st.sampled_from([None, None, 2, 3, 4])


@settings(max_examples=max(150, settings().max_examples))
@given(drafts_and_targets(), NAMED, SIZES, st.booleans())
def test_a_verdict_does_not_depend_on_which_engines_are_named(write, named, tp, with_target):
    with tempfile.TemporaryDirectory() as scratch:
        folder, target = write(scratch)
        some, every = (
            validate(folder, target=target if with_target else None, engines=engines, tp=tp).engines
            for engines in (named, ENGINES)
        )
        assert some == {key: every[key] for key in ("sglang", "vllm", *named)}


@settings(max_examples=max(150, settings().max_examples))
@given(drafts_and_targets(), st.sampled_from(list(ENGINES)), SIZES)
def test_validate_launch_and_fix_never_contradict_each_other(write, engine, tp):
    with tempfile.TemporaryDirectory() as scratch:
        (folder, target), out = write(scratch), Path(scratch, "out")
        report = validate(folder, target=target, engines=[engine], tp=tp)
        verdict, has_errors = report.engines[engine], bool(validate(folder, target=target).failures)
        command = launch_command(folder, target, engine, tp).command
        if verdict.verdict == "unknown":
            assert command or has_errors
        else:
            assert bool(command) == (verdict.verdict == "ok" or verdict.flags_mend)
        assert_fix_is_advised_exactly_where_it_works(folder, out, target, [engine])
        fixed = try_fix(folder, out, target, [engine])
        assert fixed or not report.ok
        if report.ok and "ignored-layer-count" not in found(report):  # a false layer count is always corrected
            assert [change for change in fixed.changes if not re.search("→ model.safetensors|left out", change)] == []
        if fixed:
            assert launch_command(out, target, engine).command
            assert fixed.report.engines == validate(out, target=target, engines=[engine]).engines
            assert fix_checkpoint(out, Path(scratch, "again"), target, [engine], dry_run=True).changes == []
