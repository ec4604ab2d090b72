"""schemas/tensors/v1.json agrees with the library's tensor table, and with the checkpoints that real trainers wrote."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.spec.tensors.table import tensor_table, usual_rows
from testkit.drafts import CONFIG, GOLDEN, validate
from testkit.kimi import KIMI
from tests.scripts.table_reader import canonical, shapes
from tests.strategies import edited, standard_edits, valid_configs

STANDARD_DRAFTS = [
    path.parent for path in sorted(GOLDEN.glob("*/config.json")) if "speculators" not in path.parent.name
]


def assert_same_as_the_library(config, stored=()):
    spec = EAGLE3.parse(config)
    rows = tensor_table(spec, stored).values()
    assert shapes(config, "allowed", stored) == {row.name: row.shape for row in rows}
    assert shapes(config, "required", stored) == {row.name: row.shape for row in rows if row.required}
    assert shapes(config, "usual") == {row.name: row.shape for row in usual_rows(spec)}


@given(
    valid_configs(),
    st.sets(st.sampled_from(["self_attn.qkv_proj", "mlp.gate_up_proj"])),
    st.sets(st.sampled_from(["head_dim", "num_key_value_heads", "q_lora_rank", "eagle_config", "draft_vocab_size"])),
    st.sampled_from([{}, {"model_type": "qwen3"}, {"model_type": "mistral"}, {"tie_word_embeddings": True}]),
)
def test_the_table_agrees_with_the_library_on_valid_configs(config, fused, dropped, change):
    stored = [f"layers.{index}.{name}.weight" for index in range(3) for name in fused]
    assert_same_as_the_library({key: value for key, value in config.items() if key not in dropped} | change, stored)


@settings(max_examples=max(settings().max_examples, 300))
@given(standard_edits())
def test_the_table_agrees_with_the_library_on_each_trainers_keys(edits):
    if validate(config := edited(CONFIG, edits)).ok:
        assert_same_as_the_library(config)


def test_the_table_agrees_with_the_library_on_the_corpus(reference_data):
    configs = [json.loads(path.read_bytes()) for path in reference_data.glob("corpus/drafts/*")]
    standard = [config for config in configs if "hidden_size" in config and not EAGLE3.read_config(config).violations]
    assert len(standard) > 50
    for config in standard:
        assert_same_as_the_library(config)


@pytest.mark.parametrize("folder", STANDARD_DRAFTS, ids=lambda folder: folder.name)
def test_the_table_describes_a_real_trainers_checkpoint(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 1} if "automodel" in folder.name else {}  # its config has the target's
    (path,) = folder.glob("*.safetensors")
    stored = {canonical(name): tuple(tensor.shape) for name, tensor in load_file(path).items()}
    assert shapes(config, "required", stored).items() <= stored.items() <= shapes(config, "allowed", stored).items()


def test_the_table_gives_the_published_kimi_k2_shapes_and_parameter_count():
    norms = ("layers.0.input_layernorm", "layers.0.hidden_norm", "layers.0.post_attention_layernorm", "norm")
    config = {key: value for key, value in KIMI.items() if key not in ("num_key_value_heads", "eagle_config")}
    derived = shapes(config, "usual")
    assert derived == {
        "fc.weight": (7168, 21504),
        **{f"layers.0.self_attn.{letter}_proj.weight": (8192, 14336) for letter in "qkv"},
        "layers.0.self_attn.o_proj.weight": (7168, 8192),
        **{f"layers.0.mlp.{name}_proj.weight": (18432, 7168) for name in ("gate", "up")},
        "layers.0.mlp.down_proj.weight": (7168, 18432),
        **{f"{name}.weight": (7168,) for name in norms},
        "lm_head.weight": (32000, 7168),
        "d2t": (32000,),
        "t2d": (163840,),
    }
    assert sum(map(math.prod, derived.values())) == 1_191_144_704
