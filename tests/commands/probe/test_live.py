"""Test how the probe runs the target with transformers, and which targets it rejects."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_spec import CannotCheckError, UsageError
from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.probe import live
from eagle3_spec.commands.probe.prompts import read_prompts
from testkit.tiny_target import probe


def test_batching_does_not_change_the_answers(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "ANSWER_TOKENS", 12)
    (tmp_path / "prompts.txt").write_text("Hi\nA much longer question?\nThe third\n")
    together = probe(tiny, prompts=tmp_path / "prompts.txt")
    monkeypatch.setattr(live, "_BATCH_SIZE", 1)
    assert together.steps[0].rows == 36
    assert not any("approximate" in note for note in together.notes)
    assert probe(tiny, prompts=tmp_path / "prompts.txt") == together


def test_the_last_tap_is_the_state_before_the_final_norm(tiny):
    target = live.LiveTarget(open_target(tiny.target), torch.device("cpu"), False, torch.float32, False)
    (trace,) = target.traces(read_prompts(tiny.prompts, 256)[:1], (6,), torch.arange(256), lambda *_: None)
    after = tiny.model(tiny.sequences[:1], output_hidden_states=True).hidden_states[-1][0]
    torch.testing.assert_close(tiny.model.model.norm(trace.states[0]), after)
    assert not torch.allclose(trace.states[0], after)


def test_remote_code_does_not_run_without_trust_remote_code(tiny, tmp_path):
    target = shutil.copytree(tiny.target, tmp_path / "target")
    config = json.loads((target / "config.json").read_text()) | {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config"},
    }
    (target / "config.json").write_text(json.dumps(config))
    (target / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(CannotCheckError, match="--trust-remote-code"):
        probe(tiny, target=target)
    assert not (tmp_path / "ran").exists()


def test_a_target_without_a_tokenizer_needs_token_ids(tiny, tmp_path):
    target = shutil.copytree(tiny.target, tmp_path / "target", ignore=shutil.ignore_patterns("tokenizer*"))
    assert probe(tiny, target=target).ok
    with pytest.raises(CannotCheckError, match="no tokenizer files"):
        probe(tiny, target=target, prompts=None)


def test_a_long_prompt_does_not_shorten_the_other_answers(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "ANSWER_TOKENS", 10)
    target = shutil.copytree(tiny.target, tmp_path / "target")
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 20}))
    (tmp_path / "prompts.txt").write_text(f"a\n{'b' * 15}\nc")
    assert probe(tiny, target=target, prompts=tmp_path / "prompts.txt").steps[0].rows == 10 + 2 + 10
    with pytest.raises(UsageError, match="22 tokens"):
        probe(tiny, target=target)


def test_a_target_without_logits_to_keep_gives_the_same_results(tiny, monkeypatch):
    expected = probe(tiny)
    whole = type(tiny.model).forward

    def forward(self, input_ids, output_hidden_states, use_cache):
        return whole(self, input_ids, output_hidden_states=output_hidden_states, use_cache=use_cache)

    monkeypatch.setattr(type(tiny.model), "forward", forward)
    assert probe(tiny).accept_length == expected.accept_length


def test_a_target_with_several_streams_for_each_token_cannot_be_probed(tiny, monkeypatch):
    whole = type(tiny.model).forward

    def forward(self, *arguments, **options):
        output = whole(self, *arguments, **options)
        output.hidden_states = [state[:, :, None].expand(-1, -1, 4, -1) for state in output.hidden_states]
        return output

    monkeypatch.setattr(type(tiny.model), "forward", forward)
    with pytest.raises(CannotCheckError, match=r"has the shape \[4, "):
        probe(tiny)


def test_device_auto_leaves_room_for_the_draft(monkeypatch):
    monkeypatch.setattr("accelerate.utils.get_max_memory", lambda: {0: 80 * 2**30, 1: 80 * 2**30, "cpu": 2**30})
    placement = live._placement(torch.device("cuda"), 2**30)
    assert placement == {"device_map": "auto", "max_memory": {0: 74 * 2**30, 1: 80 * 2**30, "cpu": 2**30}}


def changed_target(tiny, tmp_path, change):
    target = shutil.copytree(tiny.target, tmp_path / "target")
    tensors = load_file(tiny.target / "model.safetensors")
    save_file(tensors | change(tensors), target / "model.safetensors", {"format": "pt"})
    return target


def as_fp8(tensors):
    scales = {name: tensor.abs().max() / 448 for name, tensor in tensors.items() if "_proj" in name}
    levels = {name: (tensors[name] / scale).to(torch.float8_e4m3fn) for name, scale in scales.items()}
    return levels | {f"{name}_scale": scale for name, scale in scales.items()}


@pytest.mark.parametrize("in_config", [False, True])
def test_a_target_whose_scales_transformers_skips_is_rejected(tiny, tmp_path, in_config):
    target = changed_target(tiny, tmp_path, as_fp8)
    settings = {"quant_algo": "FP8", "quant_method": "modelopt"}
    (target / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    if in_config:
        config = json.loads((target / "config.json").read_text())
        (target / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(CannotCheckError, match=r"quantised in a format|could not load"):
        probe(tiny, target=target)


def test_a_target_that_computes_nan_is_rejected(tiny, tmp_path):
    target = changed_target(tiny, tmp_path, lambda t: {"model.norm.weight": t["model.norm.weight"] * torch.nan})
    with pytest.raises(CannotCheckError, match="target's hidden states or probabilities are NaN"):
        probe(tiny, target=target)
