"""Drafts in the formats of NeMo Automodel and DeepSpec, and drafts whose layer is not supported."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from eagle3_spec import fix_checkpoint
from eagle3_spec.algorithms import format_label
from eagle3_spec.runtime import load_draft
from testkit.drafts import ATTENTION, GOLDEN, KEPT, Trap, found, only, validate
from testkit.engine_cases import CASES, YARN, write_target


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "engines"),
    [
        ("automodel-llama", ["vllm", "llama.cpp"]),
        ("automodel-eagle31", ["vllm"]),
        ("automodel-mla", ["vllm"]),
        ("deepspec-qwen3", ["vllm"]),
    ],
)
def test_the_fixed_copy_gives_the_trainers_logits_without_the_trainers_own_keys(tmp_path, name, engines):
    target = write_target(tmp_path / "target", hidden_size=32, vocab_size=96, max_position_embeddings=256)
    assert validate(GOLDEN / name, target=target).dialect == name.partition("-")[0]
    report = fix_checkpoint(GOLDEN / name, out := tmp_path / "out", target / "config.json", engines).report
    assert {report.engines[engine].verdict for engine in engines} == {"ok"}
    unmarked = {key: value for key, value in config_of(out).items() if key not in ("attn_implementation", "ttt_length")}
    (out / "config.json").write_text(json.dumps(unmarked))
    recorded = load_file(GOLDEN / f"{name}.io.safetensors")
    logits, _ = load_draft(out)(recorded["input_embeds"], recorded["aux_hidden_states"])
    torch.testing.assert_close(logits, recorded["logits"], atol=1e-4, rtol=0)


def test_deepspecs_ids_are_one_below_their_taps(draft, target):
    report = draft.deepspec().validate(target=target)
    assert (report.ok, report.engines["vllm"].taps) == (False, [2, 4, 6, 8, 10])
    assert "Eagle3Qwen3ForCausalLM" in report.findings[0].hint


def test_automodels_mla_does_not_scale_the_attention_as_the_engines_do(draft, target):
    draft.mla().automodel(rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0})
    draft.set(architectures=["Eagle3DeepseekV2ForCausalLM"], num_hidden_layers=1).replace("model.", "")
    assert "scales the attention scores by 1.63" in draft.validate(target=target).engines["vllm"].reasons[0]


@pytest.mark.parametrize("file", ["eagle3_meta.pt", "eagle_meta.pt"])
def test_fix_restores_the_vocabulary_map_from_automodels_side_file(draft, tmp_path, target, file):
    meta = {"global_step": 7, "selected_token_ids": KEPT}
    d2t = draft.tensors["d2t"]
    draft.automodel().drop("d2t", "t2d").then(lambda folder: torch.save(meta, folder / file))
    draft.saver = lambda folder, tensors: torch.save(tensors, folder / "draft_model.pt")
    report = draft.validate(target=target)
    assert (found(report, "error"), file in report.findings[0].message) == (["map-missing"], True)
    assert fix_checkpoint(draft.folder, tmp_path / "out", target).report.ok
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["d2t"], d2t)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda d: d, "LlamaForCausalLMEagle3"),
        (lambda d: d.set(model_type="qwen3").qk_norms(), "Eagle3Qwen3ForCausalLM"),
        (lambda d: d.mla(), "Eagle3DeepseekV2ForCausalLM"),
    ],
)
def test_a_missing_class_is_inferred_from_the_tensors(draft, tmp_path, target, change, name):
    assert name in only(change(draft).unset("architectures").validate()).hint
    fix_checkpoint(draft.folder, tmp_path / "out", target, ["vllm"])
    assert config_of(tmp_path / "out")["architectures"] == [name]


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.put(f"{ATTENTION}g_proj.weight", 64, 128),
        lambda d: d.put(f"{ATTENTION}sinks", 4).prefix("module."),
        lambda d: d.put("midlayer.post_feedforward_layernorm.weight", 64).set(architectures=["Gemma4Eagle3Model"]),
        lambda d: d.mla().automodel(mla_use_nope=True),
        lambda d: d.set(architectures=["MyDraft"], attn_logit_softcapping=50.0),
        lambda d: d.set(architectures=["MyEagle3"], residual_multiplier=0.22),
        lambda d: d.set(architectures=["MyEagle3"], use_rope=False),
        lambda d: d.set(architectures=["MyEagle3"], parallel_block=True),
        lambda d: d.set(architectures=["MyEagle3"], norm_type="layernorm"),
        lambda d: d.set(architectures=["Gemma3Eagle3ForCausalLM"], model_type="gemma3_text"),
        lambda d: d.set(architectures=["GraniteForCausalLM"], model_type="granite", residual_multiplier=0.22),
        lambda d: d.put(f"model.{ATTENTION}g_proj.weight", 64, 128),
        lambda d: d.put("midlayer.input_layernorm.bias", 64),
        lambda d: d.put(f"{ATTENTION}q_norm.weight", 64).put(f"{ATTENTION}k_norm.weight", 32),
        lambda d: d.put(f"{ATTENTION}q_proj.weight", 128, 128).set(attn_output_gate=True),
        lambda d: d.deepspec().set(num_hidden_layers=2),
    ],
)
def test_an_unsupported_layer_gets_no_verdict_and_no_advice(draft, tmp_path, target, cli, change):
    report = change(draft).validate(target=target, engines=["llama.cpp"])
    assert (report.ok, report.failures, "cannot check" in report.incomplete) == (False, [], True)
    assert {result.verdict for result in report.engines.values()} == {"unknown"}
    assert not [
        finding for finding in report.findings if re.search("[Rr]emove|[Rr]ename|Write|eagle3-spec fix", finding.hint)
    ]
    assert cli("fix", draft.folder, tmp_path / "out", "--target", target)[0] == 3
    assert cli("launch", draft.folder, "--target", target, "--engine=sglang")[:2] == (3, "")


def test_keys_that_were_only_copied_from_a_target_are_ignored(draft):
    assert draft.set(architectures=["LlamaForCausalLMEagle3"], attn_output_gate=True).validate().ok
    assert draft.automodel(swiglu_limit=7.0).validate().ok


def test_gelu_is_valid_and_no_hint_says_to_change_it(tmp_path, target):
    folder = CASES["hidden_act_gelu"].write(tmp_path / "gelu")
    assert {finding.hint[:31] for finding in validate(folder, target=target).failures} == {
        "Train the draft again with silu"
    }
    report = validate(folder, target=target, depth="forward", ignore=["engine-verdict"])
    assert (report.ok, report.contract, found(report, "warning")) == (True, "v2", ["activation"])
    assert report.findings[0].hint.startswith("Train the draft again with silu")
    assert {result.verdict for result in report.engines.values()} == {"fails"}
    mlp = load_draft(folder).layers[0].mlp
    states = torch.randn(3, 64)
    expected = mlp.down_proj(torch.nn.functional.gelu(mlp.gate_proj(states)) * mlp.up_proj(states))
    torch.testing.assert_close(mlp(states), expected)


def test_the_hint_for_an_unknown_activation_does_not_say_to_replace_the_trained_one(draft):
    assert only(draft.set(hidden_act="xielu").validate()).hint.startswith(
        "Set hidden_act to the value that was used in training"
    )


def test_a_config_without_a_trainers_mark_is_not_shown_as_specforge(draft, cli):
    assert draft.validate().dialect == "specforge"
    assert all("specforge" not in cli(command, draft.folder)[1].lower() for command in ("validate", "inspect"))


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("specforge", "standard config"),
        ("gguf", "GGUF metadata"),
        ("automodel", "NeMo Automodel config"),
        ("unknown", "unknown config"),
    ],
)
def test_each_format_has_a_label_for_reports(name, label):
    assert format_label(name) == label


def test_no_class_is_suggested_for_a_config_with_unknown_keys(draft, tmp_path, target, cli):
    report = draft.unset("architectures").set(residual_multiplier=0.22).validate()
    assert "LlamaForCausalLMEagle3" not in str(report)
    assert cli("fix", draft.folder, tmp_path / "out", "--target", target)[0] == 3


def test_an_invalid_or_unsafe_side_file_is_not_used(draft, tmp_path):
    file = draft.automodel().drop("d2t", "t2d").save() / "eagle_meta.pt"
    torch.save({"selected_token_ids": torch.full((64,), -(2**63))}, file)
    assert "eagle_meta.pt" not in validate(draft.folder).findings[0].message
    torch.save(Trap(tmp_path / "sprung"), file)
    (draft.folder / "model.safetensors").unlink()
    torch.save(draft.tensors, draft.folder / "draft_model.pt")
    assert "unsafe-pickle" in found(validate(draft.folder))
