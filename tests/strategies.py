"""Hypothesis strategies for configs and for JSON."""

from drafts import IDS
from hypothesis import strategies as st

SCALARS = st.one_of(
    st.sampled_from([None, True, False, 0, 1, -1, 3, 256, 257, 0.0, 1.0, 3.0, 0.5, 4096.0, 2**31, 1e300, 10**30]),
    st.sampled_from(["", "1", "true", "silu", "yarn", "bfloat16", "eagle3", "full_attention", "sliding_attention"]),
    st.integers(-5, 5000),
)
JSON = st.recursive(
    SCALARS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)


@st.composite
def sound_configs(draw):
    def pick(*values):
        return draw(st.sampled_from(values))

    groups, vocab = pick(1, 2, 3), draw(st.integers(40, 90))
    heads = groups * pick(1, 2)
    config = {
        "architectures": [pick("LlamaForCausalLMEagle3", "Eagle3Qwen3ForCausalLM", "Eagle3DeepseekV2ForCausalLM")],
        "model_type": "llama",
        "num_hidden_layers": pick(1, 1, 2, 3),
        "hidden_size": heads * pick(4, 6, 10),
        "intermediate_size": draw(st.integers(2, 40)),
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": pick(None, 4, 8),
        "vocab_size": vocab,
        "draft_vocab_size": pick(vocab, vocab - 1, vocab // 3),
        "dtype": pick("bfloat16", "float16", "float32"),
        "rope_theta": 1e4,
        "eagle_config": {IDS: list(range(pick(1, 3, 4))), "use_aux_hidden_state": pick(True, True, False)},
        "q_lora_rank": pick(None, 5),
        **{key: pick(2, 6) for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")},
        **{flag: draw(st.booleans()) for flag in ("fc_norm", "norm_before_fc", "attention_bias", "mlp_bias", "bias")},
    }
    if draw(st.booleans()):
        config["target_hidden_size"] = pick(7, 12)
    if "Deepseek" not in config["architectures"][0]:
        del config["kv_lora_rank"]
    return config
