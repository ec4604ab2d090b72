"""Find out how each target class captures states: build it in the sandbox, call its hook, and see what is stored."""

import importlib.util
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from derive.flow import reaches_logits_processor, reaches_runner
from derive.reach import MARK, reach
from derive.sandbox import LAYERS, Anything, Module, Sandbox

_ATTRIBUTES = {"num_hidden_layers|num_layers": LAYERS, "is_(first|last)_rank": True, "is_cuda": lambda: True}
_DEFAULT_IDS = (2, LAYERS // 2, LAYERS - 3)
# The hook is called with three lists: ids that start with 1, ordinary ids, and ids that end at the last layer.
_TRIAL_IDS = ([1, 5, 9], [2, 5, 9], [2, 5, LAYERS])
# The name of each numbering, by the amount that the hook adds to the ids in each of those lists.
_NUMBERINGS = {(1, 1, 1): "add-one", (1, 0, 0): "first-id", (1, 1, 0): "last-id", (0, 0, 0): "as-given"}

Capture = dict[str, object] | str | None
"""How a class captures. "refused" if its states never reach the engine, and None if the analysis cannot decide."""


def sglang_targets(root: Path, capture_of: Callable | None = None) -> dict[str, Capture]:
    """Return how each of SGLang's model classes captures, by class name. By default, this is about EAGLE-3."""
    sandbox = Sandbox(root, r"sglang\.srt\.models\..*", Anything(_ATTRIBUTES))
    folder = root / "sglang/srt/models"
    modules = (sandbox.load(f"sglang.srt.models.{path.stem}") for path in sorted(folder.iterdir()))
    entries = (vars(module).get("EntryClass", []) for module in modules)
    classes = [model_class for entry in entries for model_class in (entry if isinstance(entry, list) else [entry])]
    return {
        model_class.__name__: (capture_of or _sglang_capture)(sandbox, model_class)
        for model_class in classes
        if isinstance(model_class, type)
    }


def _sglang_capture(sandbox: Sandbox, target: type) -> Capture:
    if not hasattr(target, "set_eagle3_layers_to_capture"):
        return None if hasattr(target, "__getattr__") else "refused"
    return _capture(sandbox, target, "layers_to_capture", target.set_eagle3_layers_to_capture, reaches_logits_processor)


def sglang_block_targets(root: Path) -> dict[str, Capture]:
    """Return how each of SGLang's model classes captures for DFlash and DSpark, by class name."""
    return sglang_targets(root, _sglang_block_capture)


def _sglang_block_capture(sandbox: Sandbox, target: type) -> Capture:
    if hasattr(target, "set_dspark_layers_to_capture") or hasattr(target, "__getattr__"):
        return None  # the two algorithms may then capture in different ways
    if not hasattr(target, "set_dflash_layers_to_capture"):
        return "refused"
    hook = target.set_dflash_layers_to_capture
    trials = [_try_hook(_build(target, sandbox.anything), "layers_to_capture", hook, ids) for ids in _TRIAL_IDS]
    taps = _available_taps(sandbox, trials[0], reaches_logits_processor)
    if isinstance(taps, dict) and all(trial.shifts == {1} for trial in trials):
        return {"numbering": "add-one", **taps}
    return None


def vllm_registry(root: Path, *tables: str) -> dict[str, tuple[str, str]]:
    """Return (module, class name) for each architecture in these tables of vLLM's model registry."""
    name = "vllm.model_executor.models.registry"
    registry = vars(Sandbox(root, name, Anything({})).load(name))
    return {key: location for table in tables for key, location in registry[table].items()}


def vllm_targets(root: Path) -> dict[str, Capture]:
    """Return how each of vLLM's model classes captures, by architecture."""
    tables = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
    registry = vllm_registry(root, *tables)

    def find(architecture: str):
        module, name = registry[architecture]
        return getattr(sandbox.load(module if "." in module else f"vllm.model_executor.models.{module}"), name, None)

    def with_hf_config(_, architectures=None):
        return Anything(attributes | {"architectures": architectures or attributes["architectures"]})

    def inner_model(vllm_config, *_, model_class=None, **__):
        return _build(model_class or find(vllm_config.architectures[0]), anything)

    attributes = _ATTRIBUTES | {
        # If a wrapper class picks its language model from the config, assume Llama.
        "architectures": ["LlamaForCausalLM"],
        "with_hf_config": with_hf_config,
        "convert_model_cls": lambda model_class, _: model_class,
        # Some packages import their model class lazily.
        "import_module": lambda name, package=None: sandbox.load(importlib.util.resolve_name(name, package)),
    }
    anything = Anything(attributes)
    replaced = {"initialize_model": inner_model, "make_layers": anything}
    sandbox = Sandbox(root, r"vllm\.(model_executor\.)?models\.(?!registry).*", anything, replaced)
    wrapper = sandbox.load("vllm.model_executor.models.interfaces").SupportsMultiModal
    # These methods need the real torch to find and mark a wrapper's submodules.
    wrapper._mark_language_model = wrapper._mark_tower_model = wrapper._mark_composite_model = anything
    wrapper.get_language_model = lambda self: vars(self).get("language_model") or self.model
    return {name: _vllm_capture(sandbox, find(name)) for name in registry}


def _vllm_capture(sandbox: Sandbox, target) -> Capture:
    if not isinstance(target, type):
        return None
    # vLLM's model runner rejects a class that has the hook but does not declare the interface.
    if not hasattr(target, "set_aux_hidden_state_layers") or not hasattr(target, "supports_eagle3"):
        return "refused"
    if _is_transformers_backend(target):
        model = object.__new__(target)  # its constructor needs the real transformers
        model.aux_hidden_state_layers = _DEFAULT_IDS
        capture = _available_taps(sandbox, _Trial(model, model, {0}), reaches_runner)
        if not isinstance(capture, dict):
            return capture
        return {"numbering": "as-given", "default_shift": 0, **capture, **_pipeline_support([target])}
    capture = _capture(sandbox, target, "aux_hidden_state_layers", _call_vllm_hook, reaches_runner)
    return (
        capture | _pipeline_support(_build(target, sandbox.anything).descendants())
        if isinstance(capture, dict)
        else capture
    )


def _call_vllm_hook(model: Module, ids: list[int] | None) -> None:
    names = ("get_eagle3_default_aux_hidden_state_layers", "get_eagle3_aux_hidden_state_layers")
    default = next((getattr(model, name) for name in names if hasattr(model, name)), tuple)
    model.set_aux_hidden_state_layers(ids or default())


def _pipeline_support(parts: list) -> dict[str, bool]:
    return {"pipeline": any(getattr(part, "supports_aux_hidden_states_over_pp", False) for part in parts)}


def _is_transformers_backend(target: type) -> bool:
    """Return whether a class belongs to vLLM's Transformers backend, which wraps a model that transformers builds."""
    return target.__name__.startswith("Transformers")


def _transformers_backend_reach(target: type) -> dict[str, bool]:
    return {"first_tap": "layer == 0" in inspect.getsource(target.set_aux_hidden_state_layers), "last_tap": True}


def _build(target: type, anything: Anything) -> Module:
    """Construct a model, with the stand-in for every required argument."""
    parameters = list(inspect.signature(target.__init__).parameters.values())[1:]
    required = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and "VAR" not in parameter.kind.name
    ]
    return target(**dict.fromkeys(required, anything))


class _Trial(NamedTuple):
    """A model after one call of its hook."""

    model: Module
    decoder: Module | None
    """The submodule in which the hook stored the layer ids."""
    shifts: set[int]
    """The amounts that the hook added to the ids. Empty if they are unclear."""


def _capture(sandbox: Sandbox, target: type, attribute: str, hook: Callable, reaches_engine: Callable) -> Capture:
    """Return how a class captures. `hook` sets `attribute`, and `reaches_engine` is the engine's check from flow.py."""
    default, *trials = (
        _try_hook(_build(target, sandbox.anything), attribute, hook, ids) for ids in (None, *_TRIAL_IDS)
    )
    taps = _available_taps(sandbox, default, reaches_engine)
    if taps != _available_taps(sandbox, trials[0], reaches_engine):  # the hook works only with ids, or only without
        return None
    if not isinstance(taps, dict):
        return taps
    numbering = _NUMBERINGS.get(tuple(shift for trial in trials for shift in trial.shifts))
    if len(default.shifts) != 1 or not numbering:
        return None
    return {"numbering": numbering, "default_shift": default.shifts.pop(), **taps}


def _try_hook(model: Module, attribute: str, hook: Callable, ids: list[int] | None) -> _Trial:
    for module in model.descendants():
        if isinstance(vars(module).get("layers"), Anything):  # the stand-in would forget the hook's MARK attributes
            module.layers = [Module() for _ in range(LAYERS)]
    with suppress(Exception):
        hook(model, ids)
        decoder = next(module for module in reversed(model.descendants()) if vars(module).get(attribute))
        stored_ids = getattr(decoder, attribute)
        if _marked_layers(decoder) not in ([], [index for index in stored_ids if index < LAYERS]):
            return _Trial(model, decoder, set())  # the marked layers and the list of ids disagree
        return _Trial(model, decoder, {new - old for new, old in zip(stored_ids, ids or _DEFAULT_IDS, strict=True)})
    return _Trial(model, None, set())


def _marked_layers(decoder: Module) -> list[int]:
    return [index for index, layer in enumerate(vars(decoder).get("layers", ())) if vars(layer).get(MARK)]


def _available_taps(sandbox: Sandbox, trial: _Trial, reaches_engine: Callable) -> Capture:
    """Return the result of `reach` for the decoder, provided that the captured states also get to the engine."""
    model, decoder, _ = trial
    if not decoder:
        # The hook stored nothing. The sandbox may be the cause, unless the decoder cannot capture in any case.
        language_model = vars(model).get("language_model", model)
        usual_decoder = vars(language_model).get("model", language_model)
        return "refused" if reach(sandbox, type(usual_decoder), has_marks=True) == "refused" else None
    if _is_transformers_backend(type(decoder)):
        taps = _transformers_backend_reach(type(decoder))
    else:
        taps = reach(sandbox, type(decoder), has_marks=bool(_marked_layers(decoder)))
    if not isinstance(taps, dict):
        return taps
    is_delivered = reaches_engine(sandbox, model, decoder)
    if is_delivered is None:
        return None
    return taps if is_delivered else "refused"
