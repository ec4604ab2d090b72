"""The exported table alone, with none of the package's code, gives the published Kimi-K2 draft."""

import math

from tests.scripts.table_reader import shapes

CONFIG = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 64,
    "head_dim": 128,
    "vocab_size": 163840,
    "draft_vocab_size": 32000,
}
NORMS = ("layers.0.input_layernorm", "layers.0.hidden_norm", "layers.0.post_attention_layernorm", "norm")


def test_the_shapes_and_the_parameter_count():
    derived = shapes(CONFIG, "usual")
    assert derived == {
        "fc.weight": (7168, 21504),
        **{f"layers.0.self_attn.{letter}_proj.weight": (8192, 14336) for letter in "qkv"},
        "layers.0.self_attn.o_proj.weight": (7168, 8192),
        **{f"layers.0.mlp.{name}_proj.weight": (18432, 7168) for name in ("gate", "up")},
        "layers.0.mlp.down_proj.weight": (7168, 18432),
        **{f"{name}.weight": (7168,) for name in NORMS},
        "lm_head.weight": (32000, 7168),
        "d2t": (32000,),
        "t2d": (163840,),
    }
    assert sum(map(math.prod, derived.values())) == 1_191_144_704
