"""Build each target class on stand-ins, call its capture hook, and see which states come back."""

import importlib.util
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from flow import reaches_logits_processor, reaches_runner
from reach import MARK, reach
from sandbox import Sandbox
from standins import LAYERS, Anything, Module

_WORLD = {"num_hidden_layers|num_layers": LAYERS, "is_(first|last)_rank": True, "is_cuda": lambda: True}
_DEFAULT = (2, LAYERS // 2, LAYERS - 3)
# For each numbering, what it adds to ids that start with 1, to ordinary ones, and to those that end at the last layer.
_TRIED = ([1, 5, 9], [2, 5, 9], [2, 5, LAYERS])
_NUMBERINGS = {(1, 1, 1): "add-one", (1, 0, 0): "first-id", (1, 1, 0): "last-id", (0, 0, 0): "as-given"}

Capture = dict[str, object] | str | None
"""How a class captures. "refused" if its states never come back, and None if that could not be told."""


def sglang_targets(root: Path) -> dict[str, Capture]:
    sandbox = Sandbox(root, r"sglang\.srt\.models\..*", Anything(_WORLD))
    folder = root / "sglang/srt/models"
    modules = (sandbox.load(f"sglang.srt.models.{path.stem}") for path in sorted(folder.iterdir()))
    entries = (vars(module).get("EntryClass", []) for module in modules)
    classes = [item for entry in entries for item in (entry if isinstance(entry, list) else [entry])]
    return {item.__name__: _sglang_capture(sandbox, item) for item in classes if isinstance(item, type)}


def _sglang_capture(sandbox: Sandbox, target: type) -> Capture:
    if not hasattr(target, "set_eagle3_layers_to_capture"):
        return None if hasattr(target, "__getattr__") else "refused"
    return _capture(sandbox, target, "layers_to_capture", target.set_eagle3_layers_to_capture, reaches_logits_processor)


def vllm_registry(root: Path, *tables: str) -> dict[str, tuple[str, str]]:
    """The module and the class for each architecture in these tables."""
    name = "vllm.model_executor.models.registry"
    registry = vars(Sandbox(root, name, Anything({})).load(name))
    return {key: place for table in tables for key, place in registry[table].items()}


def vllm_targets(root: Path) -> dict[str, Capture]:
    tables = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
    registry = vllm_registry(root, *tables)

    def find(architecture: str):
        module, name = registry[architecture]
        return getattr(sandbox.load(module if "." in module else f"vllm.model_executor.models.{module}"), name, None)

    def with_hf_config(_, architectures=None):
        return Anything(world | {"architectures": architectures or world["architectures"]})

    def inner_model(vllm_config, *_, model_class=None, **__):
        return _build(model_class or find(vllm_config.architectures[0]), anything)

    world = _WORLD | {
        # A wrapper that leaves its language model to the config is taken to wrap a Llama.
        "architectures": ["LlamaForCausalLM"],
        "with_hf_config": with_hf_config,
        "convert_model_cls": lambda model_class, _: model_class,
        # Some packages import their model class only when it is asked for.
        "import_module": lambda name, package=None: sandbox.load(importlib.util.resolve_name(name, package)),
    }
    anything = Anything(world)
    replaced = {"initialize_model": inner_model, "make_layers": anything}
    sandbox = Sandbox(root, r"vllm\.(model_executor\.)?models\.(?!registry).*", anything, replaced)
    wrapper = sandbox.load("vllm.model_executor.models.interfaces").SupportsMultiModal
    # These find and mark a wrapper's parts through torch.
    wrapper._mark_language_model = wrapper._mark_tower_model = wrapper._mark_composite_model = anything
    wrapper.get_language_model = lambda self: vars(self).get("language_model") or self.model
    return {name: _vllm_capture(sandbox, find(name)) for name in registry}


def _vllm_capture(sandbox: Sandbox, target) -> Capture:
    if not isinstance(target, type):
        return None
    # vLLM's runner refuses a class that has the hook but does not declare the interface.
    if not hasattr(target, "set_aux_hidden_state_layers") or not hasattr(target, "supports_eagle3"):
        return "refused"
    if _is_backend(target):
        model = object.__new__(target)  # its constructor needs the real transformers
        model.aux_hidden_state_layers = _DEFAULT
        found = _returned_taps(sandbox, _Trial(model, model, {0}), reaches_runner)
        if not isinstance(found, dict):
            return found
        return {"numbering": "as-given", "default_shift": 0, **found, **_pipeline([target])}
    found = _capture(sandbox, target, "aux_hidden_state_layers", _call_vllm_hook, reaches_runner)
    return found | _pipeline(_build(target, sandbox.anything).descendants()) if isinstance(found, dict) else found


def _call_vllm_hook(model: Module, ids: list[int] | None) -> None:
    names = ("get_eagle3_default_aux_hidden_state_layers", "get_eagle3_aux_hidden_state_layers")
    default = next((getattr(model, name) for name in names if hasattr(model, name)), tuple)
    model.set_aux_hidden_state_layers(ids or default())


def _pipeline(parts: list) -> dict[str, bool]:
    return {"pipeline": any(getattr(part, "supports_aux_hidden_states_over_pp", False) for part in parts)}


def _is_backend(target: type) -> bool:
    """vLLM's Transformers backend hooks the layers of whatever model transformers builds."""
    return target.__name__.startswith("Transformers")


def _backend_reach(target: type) -> dict[str, bool]:
    return {"first_tap": "layer == 0" in inspect.getsource(target.set_aux_hidden_state_layers), "last_tap": True}


def _build(target: type, anything: Anything) -> Module:
    parameters = list(inspect.signature(target.__init__).parameters.values())[1:]
    needed = [item.name for item in parameters if item.default is item.empty and "VAR" not in item.kind.name]
    return target(**dict.fromkeys(needed, anything))


class _Trial(NamedTuple):
    """A model after one call of its hook."""

    model: Module
    decoder: Module | None
    """The part that keeps the ids."""
    shifts: set[int]
    """What the hook added to each id."""


def _capture(sandbox: Sandbox, target: type, attribute: str, hook: Callable, is_delivered: Callable) -> Capture:
    """Return how a class captures. `hook` sets `attribute`, and `is_delivered` is the engine's test in flow.py."""
    default, *others = (_try_hook(_build(target, sandbox.anything), attribute, hook, ids) for ids in (None, *_TRIED))
    ends = _returned_taps(sandbox, default, is_delivered)
    if ends != _returned_taps(sandbox, others[0], is_delivered):  # a hook can be right only with or only without ids
        return None
    if not isinstance(ends, dict):
        return ends
    numbering = _NUMBERINGS.get(tuple(shift for trial in others for shift in trial.shifts))
    if len(default.shifts) != 1 or not numbering:
        return None
    return {"numbering": numbering, "default_shift": default.shifts.pop(), **ends}


def _try_hook(model: Module, attribute: str, hook: Callable, ids: list[int] | None) -> _Trial:
    for part in model.descendants():
        if isinstance(vars(part).get("layers"), Anything):  # the shared stand-in would lose the marks of a hook
            part.layers = [Module() for _ in range(LAYERS)]
    with suppress(Exception):
        hook(model, ids)
        decoder = next(part for part in reversed(model.descendants()) if vars(part).get(attribute))
        kept = getattr(decoder, attribute)
        if _marked_layers(decoder) not in ([], [index for index in kept if index < LAYERS]):
            return _Trial(model, decoder, set())  # the marks and the list disagree, so the numbering is unclear
        return _Trial(model, decoder, {new - old for new, old in zip(kept, ids or _DEFAULT, strict=True)})
    return _Trial(model, None, set())


def _marked_layers(decoder: Module) -> list[int]:
    return [index for index, layer in enumerate(vars(decoder).get("layers", ())) if vars(layer).get(MARK)]


def _returned_taps(sandbox: Sandbox, trial: _Trial, is_delivered: Callable) -> Capture:
    """Return the result of `reach` for the decoder, if the states that it captures also get to the engine."""
    model, decoder, _ = trial
    if not decoder:  # the hook kept nothing, which is certain to be its fault only if the decoder cannot capture
        language_model = vars(model).get("language_model", model)
        usual_decoder = vars(language_model).get("model", language_model)
        return "refused" if reach(sandbox, type(usual_decoder), has_marks=True) == "refused" else None
    if _is_backend(type(decoder)):
        ends = _backend_reach(type(decoder))
    else:
        ends = reach(sandbox, type(decoder), has_marks=bool(_marked_layers(decoder)))
    if not isinstance(ends, dict):
        return ends
    return {True: ends, False: "refused", None: None}[is_delivered(sandbox, model, decoder)]
