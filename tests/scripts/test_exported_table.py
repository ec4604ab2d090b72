"""The exported table says what the library's does, and describes what other people's trainers stored."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.spec.tensors.table import tensor_table, usual_rows
from testkit.drafts import CONFIG, GOLDEN, validate
from tests.scripts.table_reader import canonical, shapes
from tests.strategies import edited, flat_edits, sound_configs

FLAT = [path.parent for path in sorted(GOLDEN.glob("*/config.json")) if "speculators" not in path.parent.name]


def assert_same_as_the_library(config, stored=()):
    spec = EAGLE3.parse(config)
    rows = tensor_table(spec, stored).values()
    assert shapes(config, "allowed", stored) == {row.name: row.shape for row in rows}
    assert shapes(config, "required", stored) == {row.name: row.shape for row in rows if row.required}
    assert shapes(config, "usual") == {row.name: row.shape for row in usual_rows(spec)}


@given(
    sound_configs(),
    st.sets(st.sampled_from(["self_attn.qkv_proj", "mlp.gate_up_proj"])),
    st.sets(st.sampled_from(["head_dim", "num_key_value_heads", "q_lora_rank", "eagle_config", "draft_vocab_size"])),
    st.sampled_from([{}, {"model_type": "qwen3"}, {"model_type": "mistral"}, {"tie_word_embeddings": True}]),
)
def test_it_agrees_with_the_library(config, fused, dropped, change):
    stored = [f"layers.{index}.{name}.weight" for index in range(3) for name in fused]
    assert_same_as_the_library({key: value for key, value in config.items() if key not in dropped} | change, stored)


@settings(max_examples=max(settings().max_examples, 300))
@given(flat_edits())
def test_it_agrees_on_each_trainers_keys(edits):
    if validate(config := edited(CONFIG, edits)).ok:
        assert_same_as_the_library(config)


def test_it_agrees_on_the_corpus(reference_data):
    configs = [json.loads(path.read_bytes()) for path in reference_data.glob("corpus/drafts/*")]
    flat = [config for config in configs if "hidden_size" in config and not EAGLE3.read_config(config).violations]
    assert len(flat) > 50
    for config in flat:
        assert_same_as_the_library(config)


@pytest.mark.parametrize("folder", FLAT, ids=lambda folder: folder.name)
def test_it_describes_a_trainers_checkpoint(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 1} if "automodel" in folder.name else {}  # it states the target's
    (path,) = folder.glob("*.safetensors")
    stored = {canonical(name): tuple(tensor.shape) for name, tensor in load_file(path).items()}
    assert shapes(config, "required", stored).items() <= stored.items() <= shapes(config, "allowed", stored).items()
