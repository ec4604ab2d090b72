"""Find out which config keys each draft class reads and which biases it builds, by running its constructor."""

import ast
import copy
from collections.abc import Iterator
from pathlib import Path

from derive.sandbox import Anything, Module, Sandbox

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 256, "draft_vocab_size": 64}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "max_position_embeddings": 8192}
_MLA_SIZES = {"q_lora_rank": 24, "kv_lora_rank": 20, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
_BASE_CONFIG = _SIZES | {
    "model_type": "llama",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_BASE_CONFIG |= {"rope_theta": 1e4, "rope_scaling": None, "pad_token_id": None}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096, "rope_theta": 1e4}
_BIAS_KEYS = ("attention_bias", "mlp_bias", "bias")
# A class reads some keys only if another key has a certain value, so these variants are traced too.
_CONFIG_VARIANTS = (
    {"layer_types": ["sliding_attention"], "sliding_window": 64},
    {"model_type": "llama4_text", "intermediate_size_mlp": 128},
    {"rope_scaling": _YARN, "rope_parameters": _YARN},
)
# The config keys that turn on each optional norm.
_NORM_KEYS = {"fc_norm": ("fc_norm", "use_aux_norm"), "input_norm": ("norm_before_fc", "eagle_config.norm_before_fc")}
_LINEAR_CLASSES = ("Linear", "ReplicatedLinear", "QKVParallelLinear", "RowParallelLinear", "ColumnParallelLinear")
_LINEAR_CLASSES += ("MergedColumnParallelLinear",)
_FUSED_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class _RecordingDict(dict):
    """A dictionary that adds each key that is looked up to `read_keys`."""

    def __init__(self, values: dict, prefix: str, read_keys: set[str]) -> None:
        super().__init__(values)
        self.prefix = prefix
        self.read_keys = read_keys

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key) -> bool:
        self.read_keys.add(f"{self.prefix}{key}")
        return super().__contains__(key)

    def __getitem__(self, key):
        self.read_keys.add(f"{self.prefix}{key}")
        return super().__getitem__(key)

    def get(self, key, default=None):
        return self[key] if key in self else default  # noqa: SIM401 (this method is `get` itself)


class _RecordingConfig:
    """A stand-in for a transformers config that records which of its attributes are read."""

    def __init__(self, values: dict, read_keys: set[str]) -> None:
        vars(self)["_values"] = _RecordingDict(
            values | {"eagle_config": _RecordingDict({}, "eagle_config.", read_keys)}, "", read_keys
        )

    def __getattr__(self, key: str):
        if key.startswith("_") or key not in self._values:
            raise AttributeError(key)
        return self._values[key]

    def __setattr__(self, key: str, value) -> None:
        self._values[key] = value


class _Linear(Module):
    """A stand-in for a linear layer that remembers whether it has a bias."""

    def __init__(self, *_, bias=True, **__) -> None:
        self.has_bias = bool(bias)

    def __getattr__(self, name: str):
        return Anything({})


class _ModuleList(Module, list):
    def __init__(self, modules=()) -> None:
        list.__init__(self, modules)
        vars(self).update({str(index): module for index, module in enumerate(self)})


class _SizeOne(int):
    """The size of a parallel group. It is 1 whether the code reads it as an attribute or calls it."""

    def __call__(self, *_, **__) -> int:
        return 1


def _biased_modules(model: Module) -> Iterator[str]:
    """Yield the name of each linear layer that has a bias, with fused layers split into their parts."""
    for part in model.descendants(6):
        for name, child in vars(part).items():
            if isinstance(child, _Linear) and child.has_bias:
                yield from _FUSED_PARTS.get(name, (name,))


def _unused_norm_keys(path: Path) -> set[str]:
    """Return the keys that have no effect, because the class in this file never applies the norm that they turn on."""
    functions = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef))
    forward_functions = [node for node in functions if node.name not in ("__init__", "load_weights")]
    used = {
        node.attr for function in forward_functions for node in ast.walk(function) if isinstance(node, ast.Attribute)
    }
    return {key for norm, keys in _NORM_KEYS.items() if norm not in used for key in keys}


class _Tracer:
    """A sandbox that is set up to construct the draft classes of one release."""

    def __init__(self, root: Path, engine: str) -> None:
        self.engine = engine
        self.attributes = {
            "ModuleList": _ModuleList,
            "|".join(_LINEAR_CLASSES): _Linear,
            "(deep)?copy": lambda item: item,
        }
        self.attributes |= {r"\w*(tp|world|dp|cp)_size": _SizeOne(1), "extract_layer_index": lambda *_: 12}
        self.attributes |= {"get_num_layers|get_total_num_hidden_layers": lambda *_: 12, "get_vocab_size": lambda: 256}
        self.attributes["speculative_draft_window_size"] = None
        self.anything = Anything(self.attributes)
        self.package = "vllm.model_executor.models" if engine == "vllm" else "sglang.srt.models"
        modules = r"llama|qwen[23]|deepseek_v2|deepseek_common\.attention_forward_methods.*|\w+_eagle3"
        self.sandbox = Sandbox(root, rf"{self.package}\.({modules})", self.anything, {"getattr": self._getattr})
        self.keys_on_by_default: set[str] = set()

    def _getattr(self, owner, name: str, *default):
        """Replace `getattr` in the sandbox, and record the config keys whose default is True."""
        if isinstance(owner, _RecordingConfig) and any(value is True for value in default):
            self.keys_on_by_default.add(name)
        return getattr(owner, name, *default)

    def _construct(self, draft_class: type, values: dict, read_keys: set[str]) -> Module:
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
        config = _RecordingConfig(copy.deepcopy(rope | values), read_keys)  # a constructor may modify the RoPE settings
        self.attributes["hf_config|hf_text_config"] = config
        return draft_class(vllm_config=self.anything) if self.engine == "vllm" else draft_class(config)

    def trace(self, module: str, class_name: str, kind: str) -> tuple[list[str], dict[str, list[str]], bool]:
        """Return (the keys that a class reads, the layers that each bias key affects, whether the trace finished)."""
        draft_class = getattr(self.sandbox.load(f"{self.package}.{module}"), class_name)
        base = _BASE_CONFIG | (_MLA_SIZES if kind == "mla" else {})
        read_keys: set[str] = set()
        self.sandbox.failures.clear()
        for changes in ({}, *_CONFIG_VARIANTS):
            self._construct(draft_class, base | changes, read_keys)
        models = {key: self._construct(draft_class, base | {key: True}, read_keys) for key in _BIAS_KEYS}
        biases = {key: sorted({*_biased_modules(model)}) for key, model in models.items()}
        if self.sandbox.failures:
            failure = self.sandbox.failures[0]
            print(f"The constructor of {class_name} in {self.sandbox.root.name} did not finish: {failure!r}")
        read_keys -= _unused_norm_keys(self.sandbox.path(f"{self.package}.{module}"))
        return sorted(read_keys), biases, not self.sandbox.failures


def draft_facts(root: Path, engine: str, classes: dict[str, tuple[str, str]]) -> dict:
    """Return the facts about a release's draft classes. `classes` maps each kind of layer to (module, class name)."""
    tracer = _Tracer(root, engine)
    traces = {kind: tracer.trace(*location, kind) for kind, location in classes.items()}
    return {
        "draft_keys": {kind: keys for kind, (keys, _, _) in traces.items()},
        "biases": {kind: biases for kind, (_, biases, _) in traces.items()},
        "partly_traced": [kind for kind, (_, _, is_complete) in traces.items() if not is_complete],
        "keys_on_by_default": sorted(tracer.keys_on_by_default),
    }


def speculators_keys(root: Path) -> list[str]:
    """Return the top-level keys that vLLM copies from a speculators config."""
    name = "vllm.transformers_utils.configs.speculators.algos"
    read_keys: set[str] = set()
    sandbox = Sandbox(root, name, Anything({}))
    sandbox.load(name).update_eagle3(_RecordingDict({}, "", read_keys), {})
    if sandbox.failures:
        raise RuntimeError(f"update_eagle3 of {root.name} cannot be traced: {sandbox.failures[0]!r}")
    return sorted(read_keys)
