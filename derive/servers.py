"""Derive SGLang's default attention backend and dtype for each target class and GPU, by running SGLang's own code."""

from pathlib import Path
from types import SimpleNamespace

from derive.sandbox import Anything, Sandbox

# For each GPU generation, a pattern for the names of SGLang's platform checks that are true on it.
_GPUS = {
    "Ampere": "is_sm80",
    "Hopper": "is_sm90|is_hopper",
    "Blackwell": "is_sm100(?!_or_newer)|is_blackwell|is_sm100_or",
    "Blackwell RTX": "is_sm120|is_blackwell",
    "AMD": "is_hip",
}
_MODULES = r"sglang\.srt\.(server_args|configs\.model_config|arg_groups\.(model_override.*|overrides|.*(v4|k3)_hook))"
_OVERRIDE_MODULES = ("model_override_base", "model_overrides", "overrides")
_SIZES = {"(swa_|v_|swa_v_)?head_dim": 128, "hidden_size": 4096, "num_attention_heads": 32}
_UNSET_ARGUMENTS = (
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "quantization",
    "page_size",
)
# Config settings that can change the defaults. The facts list a variant only for the classes where it does.
_VARIANTS = {
    "": {},
    "index_topk": {"index_topk": 2048},
    "mxfp4": {"quantization_config": {"quant_method": "mxfp4"}},
}


class _AlwaysTrue:
    """A value that is true whether the code reads it as an attribute or calls it."""

    def __call__(self, *_, **__) -> bool:
        return True


class _Server:
    """A sandbox that runs the ServerArgs code of one release as if on one kind of GPU."""

    def __init__(self, root: Path, gpu: str) -> None:
        true_checks = rf"({_GPUS[gpu]}).*" + ("" if gpu == "AMD" else "|is_cuda|has_flashinfer|is_flashinfer_available")
        self.anything = Anything(
            {true_checks: _AlwaysTrue(), "is_no_spec_infer_or_topk_one|is_fa3_default_.*": _AlwaysTrue()}
        )
        replaced = dict.fromkeys(("resolving_view", "resolved_view"), lambda arguments: arguments)
        replaced |= {"model_config_of": lambda arguments: arguments.get_model_config()}
        replaced |= {"get_quantization_config": lambda config: (config.quantization_config or {}).get("quant_method")}
        self.sandbox = Sandbox(root, _MODULES, self.anything, replaced)
        self.methods = self.sandbox.load("sglang.srt.server_args").ServerArgs
        self.modules = [self.sandbox.load(f"sglang.srt.arg_groups.{name}") for name in _OVERRIDE_MODULES]

    def function(self, name: str):
        """Find a function or table by name, in ServerArgs or in the override modules. Return None if there is none."""
        owners = (self.methods, *self.modules)
        return next((vars(owner)[name] for owner in owners if name in vars(owner)), None)

    def arguments(self, architecture: str, variant: str, mla: bool):
        """Return a stand-in for ServerArgs that has the real methods, and a target of this class."""
        keys = {"index_topk": None, "quantization_config": None} | _VARIANTS[variant]
        config = SimpleNamespace(architectures=[architecture], **keys)
        config.get_text_config = lambda: config
        model = Anything({"hf_(text_)?config": config, **_SIZES})
        values = dict.fromkeys(_UNSET_ARGUMENTS) | {
            "dtype": "auto",
            "speculative_algorithm": "EAGLE3",
            "device": "cuda",
        }
        values |= {"speculative_eagle_topk": 1, "get_model_config": lambda: model, "use_mla_backend": lambda: mla}
        values |= {"get_hf_config": lambda: config}
        methods = {name: value for name, value in vars(self.methods).items() if callable(value) and name[:2] != "__"}
        arguments = type("Arguments", (), methods | {"__getattr__": lambda *_: self.anything})()
        vars(arguments).update(values)
        return arguments

    def resolve_arguments(self, architecture: str, variant: str) -> dict:
        """Return the server's arguments after SGLang has applied its overrides for this class."""
        arguments = self.arguments(architecture, variant, mla=False)
        config = arguments.get_model_config().hf_config
        if adjust := self.function("_handle_model_specific_adjustments"):
            adjust(arguments)
        for override in (self.function("_MODEL_OVERRIDE_FNS") or {}).get(architecture, []):
            vars(arguments).update(override(arguments, config) or {})
        vars(arguments).update((self.function("MODEL_OVERRIDES") or {}).get(architecture, {}))
        return vars(arguments)

    def default_backend(self, mla: bool) -> str | None:
        """Return the backend for a class without overrides, or None if this release lets its model runner choose."""
        arguments = self.arguments("LlamaForCausalLM", "", mla)
        if choose := self.function("get_default_attn_backend") or self.function("_get_default_attn_backend"):
            return choose(arguments, mla, arguments.get_model_config())
        self.function("_handle_attention_backend_compatibility")(arguments)
        return arguments.attention_backend


def server_defaults(root: Path, classes: list[str]) -> dict[str, dict]:
    """Return the default backend on each GPU, and any forced dtype.

    The keys of the result are "CLASS", "CLASS VARIANT", and for all other classes "dense" and "mla".
    """
    servers = {gpu: _Server(root, gpu) for gpu in _GPUS}
    facts = {
        kind: {
            "backends": _known_backends({gpu: server.default_backend(kind == "mla") for gpu, server in servers.items()})
        }
        for kind in ("dense", "mla")
    }
    for name in classes:
        without_variant = _defaults(servers, name, "")
        if without_variant:
            facts[name] = without_variant
        for variant in filter(None, _VARIANTS):
            if (defaults := _defaults(servers, name, variant)) != without_variant:
                facts[f"{name} {variant}"] = defaults
    return facts


def _defaults(servers: dict[str, _Server], architecture: str, variant: str) -> dict:
    resolved = {gpu: server.resolve_arguments(architecture, variant) for gpu, server in servers.items()}
    backends = {
        gpu: values["decode_attention_backend"] or values["attention_backend"] for gpu, values in resolved.items()
    }
    dtypes = {values["dtype"] for values in resolved.values()}
    defaults = {"backends": _known_backends(backends), "dtype": dtypes.pop() if len(dtypes) == 1 else "auto"}
    return {key: value for key, value in defaults.items() if value and value != "auto"}


def _known_backends(backends: dict) -> dict[str, str]:
    return {gpu: name for gpu, name in backends.items() if isinstance(name, str)}
