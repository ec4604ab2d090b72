"""Run the constructor of each draft class on a config that records which keys are read, and see what it builds."""

import ast
import copy
from collections.abc import Iterator
from pathlib import Path

from sandbox import Sandbox
from standins import Anything, Module

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 256, "draft_vocab_size": 64}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "max_position_embeddings": 8192}
_LATENT = {"q_lora_rank": 24, "kv_lora_rank": 20, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
_PLAIN = _SIZES | {"model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_PLAIN |= {"rope_theta": 1e4, "rope_scaling": None, "pad_token_id": None}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096, "rope_theta": 1e4}
_BIAS_KEYS = ("attention_bias", "mlp_bias", "bias")
# A class reads some keys only if another key has a certain value, so each of these configs is traced too.
_OTHER_CONFIGS = (
    {"layer_types": ["sliding_attention"], "sliding_window": 64},
    {"model_type": "llama4_text", "intermediate_size_mlp": 128},
    {"rope_scaling": _YARN, "rope_parameters": _YARN},
)
_NORM_KEYS = {"fc_norm": ("fc_norm", "use_aux_norm"), "input_norm": ("norm_before_fc", "eagle_config.norm_before_fc")}
_LINEAR_CLASSES = ("Linear", "ReplicatedLinear", "QKVParallelLinear", "RowParallelLinear", "ColumnParallelLinear")
_LINEAR_CLASSES += ("MergedColumnParallelLinear",)
_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class _Object(dict):
    """A JSON object that records the keys which are looked up in it."""

    def __init__(self, values: dict, prefix: str, seen: set[str]) -> None:
        super().__init__(values)
        self.prefix, self.seen = prefix, seen

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key) -> bool:
        self.seen.add(f"{self.prefix}{key}")
        return super().__contains__(key)

    def __getitem__(self, key):
        self.seen.add(f"{self.prefix}{key}")
        return super().__getitem__(key)

    def get(self, key, default=None):
        return self[key] if key in self else default  # noqa: SIM401 (this is the method that the rule suggests)


class _Config:
    """In place of a transformers config."""

    def __init__(self, values: dict, seen: set[str]) -> None:
        vars(self)["_values"] = _Object(values | {"eagle_config": _Object({}, "eagle_config.", seen)}, "", seen)

    def __getattr__(self, key: str):
        if key.startswith("_") or key not in self._values:
            raise AttributeError(key)
        return self._values[key]

    def __setattr__(self, key: str, value) -> None:
        self._values[key] = value


class _Linear(Module):
    def __init__(self, *_, bias=True, **__) -> None:
        self.has_bias = bool(bias)

    def __getattr__(self, name: str):
        return Anything({})


class _ModuleList(Module, list):
    def __init__(self, modules=()) -> None:
        list.__init__(self, modules)
        vars(self).update({str(index): module for index, module in enumerate(self)})


class _One(int):
    """The size of a parallel group, whether it is read as an attribute or called."""

    def __call__(self, *_, **__) -> int:
        return 1


def _biased_modules(model: Module) -> Iterator[str]:
    for part in model.descendants(6):
        for name, child in vars(part).items():
            yield from _PARTS.get(name, (name,)) if isinstance(child, _Linear) and child.has_bias else ()


def _unused_norm_keys(path: Path) -> set[str]:
    """A class can read a key and build its norm, and yet never apply that norm. Then the key has no effect."""
    functions = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef))
    running = [node for node in functions if node.name not in ("__init__", "load_weights")]
    used = {node.attr for function in running for node in ast.walk(function) if isinstance(node, ast.Attribute)}
    return {key for norm, keys in _NORM_KEYS.items() if norm not in used for key in keys}


class _Tracer:
    def __init__(self, root: Path, engine: str) -> None:
        self.engine = engine
        self.world = {"ModuleList": _ModuleList, "|".join(_LINEAR_CLASSES): _Linear, "(deep)?copy": lambda item: item}
        self.world |= {r"\w*(tp|world|dp|cp)_size": _One(1), "extract_layer_index": lambda *_: 12}
        self.world |= {"get_num_layers|get_total_num_hidden_layers": lambda *_: 12, "get_vocab_size": lambda: 256}
        self.world["speculative_draft_window_size"] = None
        self.anything = Anything(self.world)
        self.package = "vllm.model_executor.models" if engine == "vllm" else "sglang.srt.models"
        modules = r"llama|qwen[23]|deepseek_v2|deepseek_common\.attention_forward_methods.*|\w+_eagle3"
        self.sandbox = Sandbox(root, rf"{self.package}\.({modules})", self.anything, {"getattr": self._getattr})
        self.keys_on_by_default: set[str] = set()

    def _getattr(self, owner, name: str, *default):
        if isinstance(owner, _Config) and any(value is True for value in default):
            self.keys_on_by_default.add(name)
        return getattr(owner, name, *default)

    def _construct(self, draft_class: type, values: dict, seen: set[str]) -> Module:
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
        config = _Config(copy.deepcopy(rope | values), seen)  # a constructor may write into the RoPE object
        self.world["hf_config|hf_text_config"] = config
        return draft_class(vllm_config=self.anything) if self.engine == "vllm" else draft_class(config)

    def trace(self, module: str, class_name: str, kind: str) -> tuple[list[str], dict[str, list[str]], bool]:
        """Return the keys that the class reads, the modules that get a bias from each key, and whether it finished."""
        draft_class = getattr(self.sandbox.load(f"{self.package}.{module}"), class_name)
        base, seen = _PLAIN | (_LATENT if kind == "mla" else {}), set()
        self.sandbox.failures.clear()
        for changes in ({}, *_OTHER_CONFIGS):
            self._construct(draft_class, base | changes, seen)
        models = {key: self._construct(draft_class, base | {key: True}, seen) for key in _BIAS_KEYS}
        biases = {key: sorted({*_biased_modules(model)}) for key, model in models.items()}
        for failure in self.sandbox.failures[:1]:
            print(f"The constructor of {class_name} in {self.sandbox.root.name} did not run to its end: {failure!r}")
        seen -= _unused_norm_keys(self.sandbox.path(f"{self.package}.{module}"))
        return sorted(seen), biases, not self.sandbox.failures


def draft_facts(root: Path, engine: str, classes: dict[str, tuple[str, str]]) -> dict:
    """`classes` has the module and the class for each kind of layer."""
    tracer = _Tracer(root, engine)
    traces = {kind: tracer.trace(*place, kind) for kind, place in classes.items()}
    return {
        "draft_keys": {kind: keys for kind, (keys, _, _) in traces.items()},
        "biases": {kind: biases for kind, (_, biases, _) in traces.items()},
        "partly_traced": [kind for kind, (_, _, is_complete) in traces.items() if not is_complete],
        "keys_on_by_default": sorted(tracer.keys_on_by_default),
    }


def speculators_keys(root: Path) -> list[str]:
    """The top-level keys that vLLM copies from a config in the speculators layout."""
    name, seen = "vllm.transformers_utils.configs.speculators.algos", set()
    sandbox = Sandbox(root, name, Anything({}))
    sandbox.load(name).update_eagle3(_Object({}, "", seen), {})
    if sandbox.failures:
        raise RuntimeError(f"update_eagle3 of {root.name} cannot be traced: {sandbox.failures[0]!r}")
    return sorted(seen)
