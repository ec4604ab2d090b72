"""Tiny instances of the main target families: which states does each capture, and which do we predict?"""

import json
from pathlib import Path

from eagle3_spec.engines import DEFAULT_ENGINES
from testkit.drafts import Draft, validate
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


def _text(architecture: str, model_type: str, *changes: dict) -> dict:
    config = TARGET | {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    return config | {key: value for change in changes for key, value in change.items()}


def _multimodal(architecture: str, model_type: str, text: dict, vision: dict) -> dict:
    top = {"architectures": [f"{architecture}ForConditionalGeneration"], "model_type": model_type, "dtype": "bfloat16"}
    return top | {"text_config": text, "vision_config": vision, "tie_word_embeddings": False}


FAMILIES = {
    "llama": TARGET,
    "deepseek": _text("DeepseekV3", "deepseek_v3", _MLA),
    "kimi-k2": _text("DeepseekV3", "kimi_k2", _MLA),
    "kimi-k2.5": _multimodal("KimiK25", "kimi_k25", _text("DeepseekV3", "kimi_k2", _MLA), _KIMI_VISION),
    "gpt-oss": _text("GptOss", "gpt_oss", _MOE, {"num_local_experts": 4, "head_dim": 64, "swiglu_limit": 7.0}),
    "qwen3-moe": _text("Qwen3Moe", "qwen3_moe", _QWEN_MOE),
    "qwen3-vl": _multimodal("Qwen3VL", "qwen3_vl", _text("Qwen3", "qwen3_vl_text", _MROPE), _QWEN_VISION),
    "qwen3-next": _text("Qwen3Next", "qwen3_next", _QWEN_MOE, _HYBRID),
    "qwen3.5": _multimodal("Qwen3_5", "qwen3_5", _text("Qwen3_5", "qwen3_5_text", _HYBRID, _MROPE), _QWEN_VISION),
    "glm": _text("Glm4Moe", "glm4_moe", _ROUTED, {"first_k_dense_replace": 1}),
    "minimax": _text(
        "MiniMaxM2", "minimax_m2", _MOE, {"num_local_experts": 4, "rotary_dim": 8, "scoring_func": "sigmoid"}
    ),
    "gemma3": _text("Gemma3", "gemma3_text", {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}),
    "gemma4": _text(
        "Gemma4",
        "gemma4_text",
        {"hidden_activation": "gelu_pytorch_tanh", "hidden_size_per_layer_input": 0, "global_head_dim": 16},
    ),
}
NAMES = list(FAMILIES)
# No ids, each numbering's own case, and both ends. Each list is written where each engine reads it.
_IDS = (None, [1, 5, 8], [3, 7, 10], [0, 4, 11], [2, 6, 12])
# An error is a verdict only if it is about the hook, an id past the last layer, or an absent residual.
_CAUSES = "eagle3|index \\d+ is out of range|NoneType"


def jobs_for(name: str, scratch: Path):
    target = scratch / "families" / name
    target.mkdir(parents=True)
    (target / "config.json").write_text(json.dumps(FAMILIES[name]))
    for index, ids in enumerate(_IDS):
        draft = Draft(scratch / "families" / f"{name}-{index}").ids(ids, ids)
        verdicts = validate(draft.save(), target=target).engines
        for engine in DEFAULT_ENGINES:
            verdict = verdicts[engine]
            job = {"case": f"{name}, ids {ids}", "draft": str(draft.folder), "target": str(target), "command": None}
            ours = _on_the_capture(verdict)
            yield (
                engine,
                job | {"ours": ours, "taps": verdict.taps if ours == "ok" else None, "cause": _CAUSES},
            )


def _on_the_capture(verdict) -> str:
    """The part of our verdict that is about the target's states, and not about the draft."""
    reasons = " ".join(verdict.reasons)
    if len(verdict.taps) != 3 or "cannot capture" in reasons:
        return "fails"
    return "degrades" if "without their residual" in reasons else "ok"
