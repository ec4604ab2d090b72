"""Which target classes can hand over aux states, and how SGLang numbers their layers. Read from each source."""

from typing import Literal

Numbering = Literal["output", "first-id", "last-id", "shifted-default"]


def _causal(*names: str) -> set[str]:
    return {f"{name}ForCausalLM" for name in names}


def _multimodal(*names: str) -> set[str]:
    return {f"{name}ForConditionalGeneration" for name in names}


_EVERYWHERE = _causal("Llama", "Llama4", "Mistral", "Phi3", "InternLM3", "Qwen2", "Qwen3", "GptOss", "Apertus")
_DEEPSEEK = _causal("DeepseekV2", "DeepseekV3", "DeepseekV32", "GlmMoeDsa", "MistralLarge3") | _multimodal("KimiK25")
_RECENT = (
    _causal("Qwen2Moe", "Qwen3Moe", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "Gemma4", "MiniMaxM2", "MiniMaxM3Sparse")
    | _multimodal("Llama4", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe", "Gemma4", "Glm5Next")
    | _multimodal("MiniMaxM3Sparse")
    | _DEEPSEEK
)
# SGLang has the hook for these, and vLLM's own classes for them do not.
NOT_IN_VLLM = _causal("Glm4Moe", "Glm4MoeLite", "Gemma3") | _multimodal("Gemma3")

SGLANG = (
    _EVERYWHERE | _RECENT | NOT_IN_VLLM | _causal("LongcatFlash", "BailingMoe", "BailingMoeV2", "ExaoneMoe", "MiniCPM5")
)
SGLANG_OLD = _EVERYWHERE | _causal("Qwen2Moe", "Qwen3Moe") | _multimodal("Llama4", "Qwen2_5_VL")
VLLM = (
    _EVERYWHERE
    | _RECENT
    | _causal("DeepseekV4", "Granite", "GraniteMoe", "MiniCPM", "MiniCPM3", "NemotronH", "HunYuanDenseV1", "SmolLM3")
    | _causal("Olmo2", "Olmo3", "SeedOss", "KimiLinear", "MiMo")
    | _multimodal("KimiK3", "Llava", "Mistral3", "Pixtral")
)
VLLM_OLD = _causal("Llama", "Llama4", "Qwen2", "Qwen3", "GptOss", "MiniCPM", "MiniCPM3")
TENSORRT_LLM = _causal("Llama", "Qwen3", "Qwen3Moe", "Qwen3Next", "GptOss", "DeepseekV3", "NemotronH")


def sglang_numbering(architecture: str) -> Numbering:
    if architecture in _DEEPSEEK | _causal("Glm4MoeLite"):
        return "first-id"
    special: dict[str, Numbering] = {
        "GptOssForCausalLM": "last-id",
        "MiniMaxM3SparseForConditionalGeneration": "shifted-default",
    }
    return special.get(architecture, "output")
