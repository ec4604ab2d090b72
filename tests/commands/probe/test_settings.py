"""Test that --engine measures the draft with the settings and tensors that the engine uses."""

import pytest
import torch

from eagle3_spec import CannotCheckError, InvalidCheckpointError, UsageError
from testkit.drafts import IDS
from testkit.tiny_target import TAPS, changed, probe
from tests.commands.probe.helpers import FAULTS, with_tensors


def test_each_engine_is_measured_with_the_taps_that_it_captures(tiny, tmp_path):
    folder = changed(tiny, tmp_path, **{IDS: [2, 4, 5]})
    with_vllm_taps = changed(tiny, tmp_path / "other", eagle_config={IDS: [1, 3, 4]})
    plain, sglang, vllm = (probe(tiny, folder, engine=name) for name in (None, "sglang", "vllm"))
    assert (plain.engine, sglang.taps, vllm.taps) == (None, list(TAPS), [2, 4, 5])
    assert (sglang.steps, vllm.steps) == (probe(tiny).steps, probe(tiny, with_vllm_taps).steps)
    assert vllm.engine.startswith("vLLM ")
    assert any("do not apply to vLLM" in note and "--engine vllm" in note for note in plain.notes)


@pytest.mark.parametrize("fault", ["flag", "embedding"])
def test_sglang_ignores_the_residual_flag_and_a_stored_table(tiny, tmp_path, fault):
    change, settings, _ = FAULTS[fault]
    folder = with_tensors(tiny, tmp_path, change, **settings, **{IDS: TAPS})
    assert probe(tiny, folder, engine="sglang").steps == probe(tiny).steps
    assert probe(tiny, folder, engine="vllm").steps == probe(tiny, folder).steps != probe(tiny).steps


def test_a_bias_that_an_engine_drops_is_left_out(tiny, tmp_path):
    sizes = {"gate": 96, "up": 96, "down": 64}
    biases = {f"midlayer.mlp.{name}_proj.bias": torch.ones(size) for name, size in sizes.items()}
    folder = with_tensors(tiny, tmp_path, lambda _: biases, mlp_bias=True)
    assert probe(tiny, folder, engine="sglang").steps == probe(tiny).steps != probe(tiny, folder).steps


@pytest.mark.parametrize(
    ("settings", "engine", "error", "words"),
    [
        ({"architectures": ["Eagle3LlamaForCausalLM"]}, "sglang", InvalidCheckpointError, "would not serve"),
        ({"tie_word_embeddings": True}, "sglang", CannotCheckError, "cannot reproduce"),
        ({}, "vlm", UsageError, "not known"),
    ],
)
def test_an_engine_that_cannot_be_measured_is_an_error(tiny, tmp_path, settings, engine, error, words):
    with pytest.raises(error, match=words):
        probe(tiny, changed(tiny, tmp_path, **settings), engine=engine)
