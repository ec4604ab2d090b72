"""The configs of tiny 12-layer targets, one for each of the main model families."""

from testkit.engine_cases import TARGET

_MOE = {"moe_intermediate_size": 64, "num_experts_per_tok": 2, "intermediate_size": 128}
_QWEN_MOE = _MOE | {"num_experts": 4, "shared_expert_intermediate_size": 64}
_ROUTED = _MOE | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 12,
}
_MLA = _ROUTED | {"q_lora_rank": 64, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_MLA |= {"v_head_dim": 128, "num_key_value_heads": 4, "head_dim": 64, "moe_layer_freq": 1}
_MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}}
_HYBRID = {"head_dim": 64, "full_attention_interval": 4}
_QWEN_VISION = {"hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "depth": 1, "out_hidden_size": 64}
_QWEN_VISION |= {"deepstack_visual_indexes": []}
_KIMI_VISION = {
    "vt_hidden_size": 64,
    "vt_intermediate_size": 64,
    "vt_num_attention_heads": 1,
    "vt_num_hidden_layers": 1,
}
_KIMI_VISION |= {"mm_hidden_size": 64, "text_hidden_size": 64}


def _text_model(architecture: str, model_type: str, *changes: dict) -> dict:
    config = TARGET | {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    return config | {key: value for change in changes for key, value in change.items()}


def _multimodal_model(architecture: str, model_type: str, text: dict, vision: dict) -> dict:
    config = {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": model_type,
        "dtype": "bfloat16",
    }
    return config | {"text_config": text, "vision_config": vision, "tie_word_embeddings": False}


FAMILIES = {
    "llama": TARGET,
    "deepseek": _text_model("DeepseekV3", "deepseek_v3", _MLA),
    "kimi-k2": _text_model("DeepseekV3", "kimi_k2", _MLA),
    "kimi-k2.5": _multimodal_model("KimiK25", "kimi_k25", _text_model("DeepseekV3", "kimi_k2", _MLA), _KIMI_VISION),
    "gpt-oss": _text_model("GptOss", "gpt_oss", _MOE, {"num_local_experts": 4, "head_dim": 64, "swiglu_limit": 7.0}),
    "qwen3-moe": _text_model("Qwen3Moe", "qwen3_moe", _QWEN_MOE),
    "qwen3-vl": _multimodal_model("Qwen3VL", "qwen3_vl", _text_model("Qwen3", "qwen3_vl_text", _MROPE), _QWEN_VISION),
    "qwen3-next": _text_model("Qwen3Next", "qwen3_next", _QWEN_MOE, _HYBRID),
    "qwen3.5": _multimodal_model(
        "Qwen3_5", "qwen3_5", _text_model("Qwen3_5", "qwen3_5_text", _HYBRID, _MROPE), _QWEN_VISION
    ),
    "glm": _text_model("Glm4Moe", "glm4_moe", _ROUTED, {"first_k_dense_replace": 1}),
    "minimax": _text_model(
        "MiniMaxM2", "minimax_m2", _MOE, {"num_local_experts": 4, "rotary_dim": 8, "scoring_func": "sigmoid"}
    ),
    "gemma3": _text_model(
        "Gemma3", "gemma3_text", {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
    ),
    "gemma4": _text_model(
        "Gemma4",
        "gemma4_text",
        {"hidden_activation": "gelu_pytorch_tanh", "hidden_size_per_layer_input": 0, "global_head_dim": 16},
    ),
}
