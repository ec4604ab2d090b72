"""Run SGLang's choice of an attention backend and a dtype, for each target class on each kind of GPU."""

from pathlib import Path
from types import SimpleNamespace

from sandbox import Sandbox
from standins import Anything

# The name of each GPU generation, and the tests of the platform that hold for it.
_GPUS = {
    "Ampere": "is_sm80",
    "Hopper": "is_sm90|is_hopper",
    "Blackwell": "is_sm100(?!_or_newer)|is_blackwell|is_sm100_or",
    "Blackwell RTX": "is_sm120|is_blackwell",
    "AMD": "is_hip",
}
_RUNS = r"sglang\.srt\.(server_args|configs\.model_config|arg_groups\.(model_override.*|overrides|.*(v4|k3)_hook))"
_GROUPS = ("model_override_base", "model_overrides", "overrides")
_SIZES = {"(swa_|v_|swa_v_)?head_dim": 128, "hidden_size": 4096, "num_attention_heads": 32}
_UNSET = ("attention_backend", "prefill_attention_backend", "decode_attention_backend", "quantization", "page_size")
# What a config may hold that changes the choice. The facts list a variant only where it does.
VARIANTS = {
    "": {},
    "index_topk": {"index_topk": 2048},
    "mxfp4": {"quantization_config": {"quant_method": "mxfp4"}},
}


class _Answer:
    """True, whether it is read as an attribute or called."""

    def __call__(self, *_, **__) -> bool:
        return True


class _Server:
    """The arguments of one release on one GPU."""

    def __init__(self, root: Path, gpu: str) -> None:
        tests = rf"({_GPUS[gpu]}).*" + ("" if gpu == "AMD" else "|is_cuda|has_flashinfer|is_flashinfer_available")
        self.anything = Anything({tests: _Answer(), "is_no_spec_infer_or_topk_one|is_fa3_default_.*": _Answer()})
        replaced = dict.fromkeys(("resolving_view", "resolved_view"), lambda arguments: arguments)
        replaced |= {"model_config_of": lambda given: given.get_model_config()}
        replaced |= {"get_quantization_config": lambda config: (config.quantization_config or {}).get("quant_method")}
        self.sandbox = Sandbox(root, _RUNS, self.anything, replaced)
        self.methods = self.sandbox.load("sglang.srt.server_args").ServerArgs
        self.modules = [self.sandbox.load(f"sglang.srt.arg_groups.{name}") for name in _GROUPS]

    def function(self, name: str):
        owners = (self.methods, *self.modules)
        return next((vars(owner)[name] for owner in owners if name in vars(owner)), None)

    def arguments(self, architecture: str, variant: str, mla: bool):
        keys = {"index_topk": None, "quantization_config": None} | VARIANTS[variant]
        config = SimpleNamespace(architectures=[architecture], **keys)
        config.get_text_config = lambda: config
        model = Anything({"hf_(text_)?config": config, **_SIZES})
        values = dict.fromkeys(_UNSET) | {"dtype": "auto", "speculative_algorithm": "EAGLE3", "device": "cuda"}
        values |= {"speculative_eagle_topk": 1, "get_model_config": lambda: model, "use_mla_backend": lambda: mla}
        values |= {"get_hf_config": lambda: config}
        methods = {name: value for name, value in vars(self.methods).items() if callable(value) and name[:2] != "__"}
        arguments = type("Arguments", (), methods | {"__getattr__": lambda *_: self.anything})()
        vars(arguments).update(values)
        return arguments

    def for_class(self, architecture: str, variant: str) -> dict:
        """What the rules for this class set."""
        arguments = self.arguments(architecture, variant, False)
        config = arguments.get_model_config().hf_config
        if adjust := self.function("_handle_model_specific_adjustments"):
            adjust(arguments)
        for override in (self.function("_MODEL_OVERRIDE_FNS") or {}).get(architecture, []):
            vars(arguments).update(override(arguments, config) or {})
        vars(arguments).update((self.function("MODEL_OVERRIDES") or {}).get(architecture, {}))
        return vars(arguments)

    def usual_backend(self, mla: bool) -> str | None:
        """The choice for any other class. None in the releases that leave it to the model runner."""
        arguments = self.arguments("LlamaForCausalLM", "", mla)
        if choose := self.function("get_default_attn_backend") or self.function("_get_default_attn_backend"):
            return choose(arguments, mla, arguments.get_model_config())
        self.function("_handle_attention_backend_compatibility")(arguments)
        return arguments.attention_backend


def server_defaults(root: Path, classes: list[str]) -> dict[str, dict]:
    """By "class", "class variant", or "dense" and "mla" for the rest: the backend on each GPU, and a forced dtype."""
    servers = {gpu: _Server(root, gpu) for gpu in _GPUS}
    found = {
        kind: {"backends": _named({gpu: server.usual_backend(kind == "mla") for gpu, server in servers.items()})}
        for kind in ("dense", "mla")
    }
    for name in classes:
        plain = _defaults(servers, name, "")
        found |= {name: plain} if plain else {}
        others = {f"{name} {variant}": _defaults(servers, name, variant) for variant in VARIANTS if variant}
        found |= {key: defaults for key, defaults in others.items() if defaults != plain}
    return found


def _defaults(servers: dict[str, _Server], architecture: str, variant: str) -> dict:
    chosen = {gpu: server.for_class(architecture, variant) for gpu, server in servers.items()}
    backends = {gpu: got["decode_attention_backend"] or got["attention_backend"] for gpu, got in chosen.items()}
    dtypes = {got["dtype"] for got in chosen.values()}
    defaults = {"backends": _named(backends), "dtype": dtypes.pop() if len(dtypes) == 1 else "auto"}
    return {key: value for key, value in defaults.items() if value and value != "auto"}


def _named(backends: dict) -> dict[str, str]:
    return {gpu: name for gpu, name in backends.items() if isinstance(name, str)}
