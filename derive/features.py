"""Detect a release's features by searching its source. `Feature` in facts/releases.py explains each feature name."""

import ast
import re
from pathlib import Path

_SGLANG_DRAFT = "srt/models/llama_eagle3.py"
_SGLANG_FLAGS = "srt/server_args.py srt/arg_groups/fields/*.py"
_VLLM_DRAFT = "model_executor/models/llama_eagle3.py"
_VLLM_ROPE = "model_executor/layers/rotary_embedding/*.py"
_VLLM_RUNNERS = "v1/worker/gpu_model_runner.py v1/worker/gpu/spec_decode/eagle/eagle3_utils.py"
# For each feature: the files to search, as globs separated by spaces, and a pattern that must occur in one of them.
_PATTERNS = {
    "sglang": {
        "several-layers": (_SGLANG_DRAFT, r"range\(config.num_hidden_layers\)"),
        "zeroed-output-bias": ("srt/layers/linear.py", r"self.bias = Parameter\(torch.zeros\(self.output_size,"),
        "numbered-names": (_SGLANG_DRAFT, r'"layers\.0"'),
        "yarn-mscale": ("srt/layers/rotary_embedding/factory.py", r'(?s)== "yarn"((?!elif).)*mscale_all_dim'),
        "draft-quantisation": (_SGLANG_FLAGS, "speculative_draft_model_quantization"),
        "draft-backend-flag": (_SGLANG_FLAGS, "speculative_draft_attention_backend"),
        "window-flag": (_SGLANG_FLAGS, "speculative_draft_window_size"),
        "serve-command": ("cli/serve.py", "def serve"),
    },
    "vllm": {
        "yarn-mscale": (_VLLM_ROPE, r"(?s)class YaRN.*attention_factor"),
        "draft-quantisation": (_VLLM_DRAFT, "get_draft_quant_config"),
        "shares-only-missing-tensors": (_VLLM_DRAFT, "process_eagle_weight"),
        "aux-ids": (_VLLM_RUNNERS, r"hf_config.{1,4}eagle_aux_hidden_state_layer_ids"),
        "reads-target-layer-ids": (_VLLM_RUNNERS, r'hf_config, "target_layer_ids"'),
        "nested-ids-in-one-runner": (_VLLM_RUNNERS, r'eagle_config.get\("eagle_aux'),
        "dynamic-rope": (_VLLM_ROPE, "max_trained_positions"),
        "long-rope-throughout": (_VLLM_ROPE, "use_long_rope"),
        "unscaled-mla-yarn": ("model_executor/models/deepseek_v2.py", r'get\("attention_factor"\) == 1'),
        "extends-positions": ("config/speculative.py", "_maybe_override_draft_max_position_embeddings"),
        "rope-limit": ("config/speculative.py", "_rope_only_sizes_cache"),
        "yarn-limit": ("config/speculative.py", "_yarn_cache_positions"),
        "v1-runner-unless-dense": ("config/vllm.py", "_is_default_v2_model_runner_model"),
    },
}
# Each of vLLM's draft classes has its own weight loader, so these patterns are searched in the file of that class.
_LOADER_PATTERNS = {
    "no-map-at-full-vocabulary": "draft_id_to_target_id = None",
    "skips-unused-input-norm": r'"input_norm\."',
    "skips-unused-biases": r"return loader.load_weights\(",  # vLLM's generic loader also loads the layers
    "skips-unknown-tensors": r"if name not in params_dict:\s+continue",
}
_LAYER_KINDS = {"llama": "llama", "qwen3": "qwen3", "deepseek": "mla", "kimi_k25": "mla"}


def matching_names(package: Path, patterns: dict[str, tuple[str, str]]) -> list[str]:
    """Return each name whose pattern occurs in one of its files."""

    def occurs(files: str, pattern: str) -> bool:
        return any(re.search(pattern, path.read_text()) for glob in files.split() for path in package.glob(glob))

    return [name for name, (files, pattern) in patterns.items() if occurs(files, pattern)]


def features(package: Path) -> list[str]:
    return sorted(matching_names(package, _PATTERNS[package.name]))


def loader_features(path: Path) -> list[str]:
    return sorted(name for name, pattern in _LOADER_PATTERNS.items() if re.search(pattern, path.read_text()))


def layer_kind(module: str) -> str | None:
    """Return the kind of layer that a draft module builds, or None if eagle3-spec does not support the module."""
    return _LAYER_KINDS.get(module.removesuffix("_eagle3")) if module.endswith("_eagle3") else None


def rope_keys(package: Path) -> list[str]:
    """Return every string in the engine's `get_rope`, and the RoPE keys that its MLA class looks up."""
    models = package / ("srt" if package.name == "sglang" else "model_executor")
    files = (*models.glob("layers/rotary_embedding.py"), *models.glob("layers/rotary_embedding/*.py"))
    nodes = (node for path in files for node in ast.parse(path.read_bytes()).body)
    get_rope = next(node for node in nodes if getattr(node, "name", None) == "get_rope")
    mla_source = (models / "models/deepseek_v2.py").read_text()
    keys = re.findall(r"'(\w+)'", ast.unparse(get_rope)) + re.findall(
        r'rope_(?:scaling|parameters).get\("(\w+)"', mla_source
    )
    return sorted(set(keys))


def sglang_reads_aux_switch(package: Path) -> bool:
    """Return whether SGLang's model runner reads use_aux_hidden_state. Tracing the draft class cannot show this."""
    return any('"use_aux_hidden_state"' in path.read_text() for path in package.glob("srt/model_executor/**/*.py"))


def attention_backends(package: Path) -> list[str]:
    source = (package / "srt/layers/attention/attention_registry.py").read_text()
    return sorted(set(re.findall(r'register_attention_backend\("(\w+)"', source)))


def allowed_model_types(package: Path) -> list[str]:
    """Return the words of which older vLLM requires one in the target's model_type. Empty if any type is allowed."""
    match = re.search(
        r"(?:eagle3_target|aux_hidden_states)_supported = (\[[^]]*\])", (package / "config/speculative.py").read_text()
    )
    return ast.literal_eval(match[1]) if match else []


def transformers_generation(root: Path) -> int:
    """Return the major version of transformers for a release: 5 if its requirement names a version 5, or else 4."""
    requirement = re.search(
        r"^Requires-Dist: transformers\b(.*)", next(root.glob("*/METADATA")).read_text(), re.MULTILINE
    )
    return 5 if re.search(r"=5\.", requirement[1]) else 4
