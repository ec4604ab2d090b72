"""Hypothesis strategies for configs and for JSON."""

from hypothesis import strategies as st

from eagle3_spec.spec.paths import ABSENT, replaced
from testkit.drafts import IDS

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
def valid_configs(draw):
    """Generate a valid config for a tiny draft, with random sizes and flags."""

    def pick(*values):
        return draw(st.sampled_from(values))

    kv_heads = pick(1, 2, 3)
    vocab = draw(st.integers(40, 90))
    heads = kv_heads * pick(1, 2)
    config = {
        "architectures": [pick("LlamaForCausalLMEagle3", "Eagle3Qwen3ForCausalLM", "Eagle3DeepseekV2ForCausalLM")],
        "model_type": "llama",
        "num_hidden_layers": pick(1, 1, 2, 3),
        "hidden_size": heads * pick(4, 6, 10),
        "intermediate_size": draw(st.integers(2, 40)),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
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


ID_LISTS = [[], [1, 5, 8], [1, 1, 8], [2, 6], [-1, 2, 3], list(range(9)), list(range(10)), None]
ROPE_TYPES = ["default", "mrope", "linear", "dynamic", "yarn", "llama3", "longrope"]
ROPE_KEYS = {
    **dict.fromkeys(("rope_type", "type"), ROPE_TYPES),
    **dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor"), (1, 4.0, None)),
    **dict.fromkeys(("short_factor", "long_factor"), ([1.0] * 8, [1.0], None)),
    **{"rope_theta": (1e4, 1e6, None), "partial_rotary_factor": (1, 0.5, 0.4, None), "truncate": (True, False)},
    **{"original_max_position_embeddings": (4096, None), "beta_fast": (32, None), "unknown": (1,)},
}
DTYPES = ["bfloat16", "float16", "half", None]
CLASSES = [
    *("LlamaForCausalLM", "Qwen3ForCausalLM", "MistralForCausalLM", "Qwen3MoeForCausalLM", "LlamaForCausalLMEagle3"),
    *("Eagle3DeepseekV2ForCausalLM", "LlamaEagle3DraftModel", "Qwen3Eagle3Model", "MyEAGLE3", "DFlashDraftModel"),
]
# Each group has keys that constrain each other, with values to try. A few edits within a group then often interact.
LAYER_GROUPS = [
    {f"{name}.{key}": values for name in ("rope_scaling", "rope_parameters") for key, values in ROPE_KEYS.items()},
    {f"rope_scaling.{key}": ROPE_KEYS[key] for key in ("rope_type", "factor", "rope_theta", "unknown")}
    | {f"rope_parameters.{key}": ROPE_KEYS[key] for key in ("type", "factor", "rope_theta")}
    | {"rope_theta": (1e4, None), "rope_scaling": ({}, None), "rope_parameters": ({}, None)},
    {
        "head_dim": (15, 10, None),
        "kv_lora_rank": (8, None),
        "qk_rope_head_dim": (7, 8),
        "partial_rotary_factor": (1, 0.4),
    }
    | {f"{name}.partial_rotary_factor": (1, 0.4, None) for name in ("rope_scaling", "rope_parameters")},
    {"num_hidden_layers": (1, 2, 9, 10), "model_type": ("qwen2", "qwen3", "gemma"), "sliding_window": (0, 64, None)}
    | {
        "use_sliding_window": (True, False),
        "layer_types": [[kind] * n for n in (0, 1, 2, 9) for kind in ("full_attention", "sliding_attention")],
    },
    {"dtype": DTYPES, "torch_dtype": DTYPES, "hidden_act": ("gelu", "tanh"), "num_key_value_heads": (3, 4)},
]
TOP_GROUPS = [
    {"architectures": [[name] for name in CLASSES], "model_type": ("llama", "qwen3", "gemma", "mlp", "x_MTP")}
    | {"num_hidden_layers": (1, 32), "draft_vocab_size": (None, 300), "eagle_config": (None,)}
    | {"medusa_num_heads": (0, 4), "dflash_config": ({}, {"a": 1}), "speculators_model_type": ("eagle", "eagle3")},
    dict.fromkeys((IDS, f"eagle_config.{IDS}", "aux_hidden_states_layer_ids", "target_layer_ids"), ID_LISTS)
    | dict.fromkeys(("num_aux_hidden_states", "eagle_config.num_aux_hidden_states"), (2, 3, 9, None))
    | {"eagle_config.use_aux_hidden_state": (True, False), "ttt_length": (7,), "_torchspec_version": ("1",)},
    dict.fromkeys(
        ("norm_before_fc", "eagle_config.norm_before_fc", "is_causal", "rope_is_neox_style"), (True, False, None)
    )
    | {
        f"eagle_config.{key}": (True, False)
        for key in ("return_hidden_post_norm", "next_layer_regular", "eh_proj_before_attn")
    }
    | dict.fromkeys(("target_hidden_size", "eagle_config.target_hidden_size"), (32, 64)),
]


def edits_of(group):
    """Generate a list of edits to the keys in a group. An edit is a path, and its new value or ABSENT."""
    edits = (
        st.tuples(st.just(tuple(path.split("."))), st.sampled_from([*values, ABSENT])) for path, values in group.items()
    )
    return st.lists(st.one_of(*edits), min_size=1, max_size=6)


def standard_edits():
    classes = {"architectures": TOP_GROUPS[0]["architectures"]}
    return st.one_of(*(edits_of(group | classes) for group in (*LAYER_GROUPS, *TOP_GROUPS)))


def speculators_edits():
    top = {"architectures": TOP_GROUPS[0]["architectures"], IDS: ID_LISTS, "dtype": DTYPES, "torch_dtype": DTYPES}
    groups = ({f"transformer_layer_config.{path}": values for path, values in group.items()} for group in LAYER_GROUPS)
    return st.one_of(*(edits_of(group | top) for group in groups))


def edited(config, edits):
    """Return a copy of the config with the edits applied."""
    for path, value in edits:
        config = replaced(config, path, value)
    return config
