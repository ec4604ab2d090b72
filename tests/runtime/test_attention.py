"""Test RoPE and the attention modules, by comparing them with transformers."""

import json

import pytest
import torch
from transformers import DeepseekV3Config, LlamaConfig
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXConfig, GPTNeoXRotaryEmbedding, apply_rotary_pos_emb
from transformers.models.llama import modeling_llama as llama

from eagle3_spec.runtime import load_draft
from eagle3_spec.runtime.attention import Cache, Context, Rotation
from testkit.drafts import MLA, OUT, K, Q, V

CAUSAL = torch.ones(12, 12, dtype=torch.bool).tril()
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
LONG = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 32,
    "short_factor": [1.5] * 8,
    "long_factor": [3.0] * 8,
}


@pytest.mark.parametrize("rows", [20, 100])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "default", "partial_rotary_factor": 0.25},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 2.0, "partial_rotary_factor": 0.5},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        YARN,
        YARN | {"truncate": False, "beta_fast": 4.0},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"partial_rotary_factor": 0.5},
        LONG,
    ],
    ids=json.dumps,
)
def test_rope_matches_transformers(draft, rope, rows):
    settings = {"max_position_embeddings": 64, "rope_parameters": rope | {"rope_theta": 500.0}}
    spec = load_draft(draft.unset("rope_theta").set(**settings).save()).spec
    # GPT-NeoX rotates like Llama, and also supports partial_rotary_factor.
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    reference = GPTNeoXRotaryEmbedding(GPTNeoXConfig(hidden_size=64, num_attention_heads=4, **settings))
    x = torch.randn(1, 4, rows, 16, generator=torch.Generator().manual_seed(0))
    positions = torch.arange(rows)
    expected, _ = apply_rotary_pos_emb(x, x, *reference(x, positions[None]))
    torch.testing.assert_close(Rotation(spec.rope, spec.rotary_width, positions, rows)(x), expected, atol=1e-4, rtol=0)


def assert_same_attention(model, reference, rotary):
    """Give the transformers module the draft's weights, which have a wider input, and compare the outputs."""
    attention = model.layers[0].self_attn
    assert {name for name, _ in reference.named_parameters()} == set(attention.state_dict())
    for name, parameter in reference.named_parameters():
        parameter.data = attention.get_parameter(name).data
    x = torch.randn(2, 12, 128, generator=torch.Generator().manual_seed(0))
    positions = torch.arange(12)
    mask = torch.zeros(1, 1, 12, 12).masked_fill(~CAUSAL, -torch.inf)
    expected = reference(hidden_states=x, position_embeddings=rotary(x, positions[None]), attention_mask=mask)[0]
    context = Context(0, Cache(), Rotation(model.spec.rope, model.spec.rotary_width, positions, 12), CAUSAL)
    torch.testing.assert_close(attention(x, context), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("query_rank", [24, None])
@pytest.mark.parametrize("rope", [{"rope_type": "default"}, YARN, YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}])
def test_mla_matches_deepseek_v3(draft, query_rank, rope):
    settings = {"rope_parameters": rope | {"rope_theta": 1e6}, "rms_norm_eps": 1e-6}
    model = load_draft(draft.mla(query_rank).set(**settings).save())
    sizes = MLA | {"q_lora_rank": query_rank, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = DeepseekV3Config(hidden_size=64, attn_implementation="eager", **sizes, **settings)
    assert_same_attention(model, deepseek.DeepseekV3Attention(config, 0), deepseek.DeepseekV3RotaryEmbedding(config))


def test_biased_attention_matches_llama(draft):
    model = load_draft(draft.set(attention_bias=True).biases(Q, K, V, OUT).save())
    config = LlamaConfig(**draft.config, attn_implementation="eager")
    assert_same_attention(model, llama.LlamaAttention(config, 0), llama.LlamaRotaryEmbedding(config))
