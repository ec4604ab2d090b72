"""The known releases of each engine, as data. Each fact was read in the source of that release."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Literal

from eagle3_spec.report.validation import Evidence
from eagle3_spec.spec.taps import SGLANG_NUMBERINGS, Numberings

Feature = Literal[
    "eagle3.1",  # fc_norm, norm_before_fc, norm_output, use_aux_hidden_state, and any number of aux states
    "several-layers",
    "yarn-mscale",  # YaRN's amplitude follows mscale and mscale_all_dim
    "draft-quantisation",  # the draft need not be quantised as the target is
    "numbered-names",  # SGLang loads layers.0 as well as midlayer
    "window-flag",  # SGLang has --speculative-draft-window-size
    "serve-command",  # SGLang has `sglang serve`
    "aux-ids",  # vLLM reads the top-level ids
    "attention-bias",  # vLLM has biases on q, k and v
    "own-embedding-and-head",  # vLLM keeps a stored embedding table and head, and has no d2t at the full vocabulary
    "skips-unused-tensors",  # vLLM skips a bias, an input_norm or an fc that it has no parameter for
    "dynamic-rope",  # vLLM leaves the base of dynamic RoPE as it is
    "yarn-limit",  # vLLM shortens the server's context to the reach of the draft's YaRN
]


@dataclass(frozen=True, kw_only=True)
class Release:
    version: str
    evidence: Evidence
    transformers: int = 5
    """The major version of transformers that it runs on."""
    features: Set[Feature] = frozenset()
    draft_classes: Mapping[str, str] = field(default_factory=dict)
    """The kind of layer that each class name builds: llama, qwen3 or mla. Empty if the name is ignored."""
    targets: Set[str]
    """The target classes that are known to provide aux hidden states."""
    refused_targets: Set[str] = frozenset()
    """Those that are known not to. Any other class gets the verdict unknown."""
    numberings: Numberings = field(default_factory=dict)
    last_tap_targets: Set[str] | None = None
    """The target classes that can capture the state after their last layer. None if all can."""
    shifted_default_targets: Set[str] = frozenset()
    """The target classes whose default taps are each one higher than usual."""


def _causal(*names: str) -> set[str]:
    return {f"{name}ForCausalLM" for name in names}


def _multimodal(*names: str) -> set[str]:
    return {f"{name}ForConditionalGeneration" for name in names}


_CLASSIC = _causal("Llama", "Llama4", "Mistral", "Phi3", "InternLM3", "Qwen2", "Qwen3", "GptOss", "Apertus")
_IN_BOTH = (
    _CLASSIC
    | _causal("Qwen2Moe", "Qwen3Moe", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "Gemma4", "MiniMaxM2", "MiniMaxM3Sparse")
    | _causal("DeepseekV2", "DeepseekV3", "DeepseekV32", "GlmMoeDsa", "MistralLarge3")
    | _multimodal("Llama4", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe", "Gemma4", "Glm5Next")
    | _multimodal("MiniMaxM3Sparse", "KimiK25")
)
_NOT_IN_VLLM = _causal("Glm4Moe", "Glm4MoeLite", "Gemma3") | _multimodal("Gemma3")
_SGLANG = _IN_BOTH | _NOT_IN_VLLM | _causal("LongcatFlash", "BailingMoe", "BailingMoeV2", "ExaoneMoe", "MiniCPM5")
_SGLANG_0_5 = _CLASSIC | _causal("Qwen2Moe", "Qwen3Moe") | _multimodal("Llama4", "Qwen2_5_VL")
_VLLM = (
    _IN_BOTH
    | _causal("DeepseekV4", "Granite", "GraniteMoe", "MiniCPM", "MiniCPM3", "NemotronH", "HunYuanDenseV1", "SmolLM3")
    | _causal("Olmo2", "Olmo3", "SeedOss", "KimiLinear", "MiMo")
    | _multimodal("KimiK3", "Llava", "Mistral3", "Pixtral")
)
_VLLM_0_11 = _causal("Llama", "Llama4", "Qwen2", "Qwen3", "GptOss", "MiniCPM", "MiniCPM3")
_RECENT: Set[Feature] = {"eagle3.1", "several-layers", "yarn-mscale", "draft-quantisation"}

# In each list the newest release comes first, and is the one that the engine's bare name stands for.
SGLANG_RELEASES = [
    Release(
        version="1.0.1",
        evidence="run",
        features={*_RECENT, "numbered-names", "window-flag", "serve-command"},
        draft_classes={"LlamaForCausalLMEagle3": "llama", "Eagle3DeepseekV2ForCausalLM": "mla"},
        targets=_SGLANG,
        numberings=SGLANG_NUMBERINGS,
        last_tap_targets={*SGLANG_NUMBERINGS} | _causal("Gemma3", "Gemma4") | _multimodal("Gemma3", "Gemma4"),
        shifted_default_targets=_multimodal("MiniMaxM3Sparse"),
    ),
    Release(
        version="0.5.4",
        evidence="source",
        transformers=4,
        draft_classes={"LlamaForCausalLMEagle3": "llama"},
        targets=_SGLANG_0_5,
        refused_targets=(_SGLANG | _VLLM) - _SGLANG_0_5,
        last_tap_targets=set(),
    ),
]
VLLM_RELEASES = [
    Release(
        version="0.35.0",
        evidence="run",
        features={
            *_RECENT,
            "aux-ids",
            "attention-bias",
            "own-embedding-and-head",
            "skips-unused-tensors",
            "dynamic-rope",
            "yarn-limit",
        },
        draft_classes={
            "LlamaForCausalLMEagle3": "llama",
            **{f"Eagle3{name}ForCausalLM": "llama" for name in ("Llama", "MiniMaxM2", "Qwen2_5vl", "Qwen3vl")},
            **{f"Eagle3{name}ForCausalLM": "mla" for name in ("DeepseekV2", "DeepseekV3")},
            "Eagle3Qwen3ForCausalLM": "qwen3",
        },
        targets=_VLLM,
        refused_targets=_NOT_IN_VLLM,
    ),
    Release(
        version="0.11.0",
        evidence="source",
        transformers=4,
        draft_classes={"LlamaForCausalLMEagle3": "llama", "Eagle3LlamaForCausalLM": "llama"},
        targets=_VLLM_0_11,
        refused_targets=(_SGLANG | _VLLM) - _VLLM_0_11,
    ),
]
TENSORRT_LLM_RELEASES = [
    Release(
        version="00458fc",
        evidence="source",
        features=_RECENT,
        targets=_causal("Llama", "Qwen3", "Qwen3Moe", "Qwen3Next", "GptOss", "DeepseekV3", "NemotronH"),
    )
]
