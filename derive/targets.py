"""Build each target class on stand-ins, call its capture hook, and see which layers it records."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from reach import never_captures, reach
from sandbox import Sandbox
from standins import LAYERS, Anything, Module

_WORLD = {"num_hidden_layers|num_layers": LAYERS, "is_(first|last)_rank": True, "is_cuda": lambda: True}
_DEFAULT = (2, LAYERS // 2, LAYERS - 3)
# For each numbering, what it adds to ids that start with 1, to ordinary ones, and to those that end at the last layer.
_TRIED = ([1, 5, 9], [2, 5, 9], [2, 5, LAYERS])
_NUMBERINGS = {(1, 1, 1): "add-one", (1, 0, 0): "first-id", (1, 1, 0): "last-id", (0, 0, 0): "as-given"}

Capture = dict[str, object] | str | None
"""How a class captures. "refused" if it has no hook, and None if that could not be told."""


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
    model = _build(target, sandbox.anything)
    return _capture(sandbox, model, "layers_to_capture", model.set_eagle3_layers_to_capture)


def vllm_registry(root: Path, *tables: str) -> dict[str, tuple[str, str]]:
    """The module and the class for each architecture in these tables."""
    name = "vllm.model_executor.models.registry"
    registry = vars(Sandbox(root, name, Anything({})).load(name))
    return {key: place for table in tables for key, place in registry[table].items()}


def vllm_targets(root: Path) -> dict[str, Capture]:
    tables = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
    registry, anything = vllm_registry(root, *tables), Anything(_WORLD)

    def find(architecture: str):
        module, name = registry[architecture]
        return getattr(sandbox.load(module if "." in module else f"vllm.model_executor.models.{module}"), name, None)

    def inner_model(*_, architectures=None, model_class=None, **__):
        """A wrapper that leaves its language model to the config is taken to wrap a Llama."""
        return _build(model_class or find(architectures[0] if architectures else "LlamaForCausalLM"), anything)

    replaced = {"init_vllm_registered_model": inner_model, "initialize_model": inner_model, "make_layers": anything}
    sandbox = Sandbox(root, r"vllm\.(model_executor\.)?models\.(?!registry).*", anything, replaced)
    wrapper = sandbox.load("vllm.model_executor.models.interfaces").SupportsMultiModal
    # These find and mark a wrapper's parts through torch.
    wrapper._mark_language_model = wrapper._mark_tower_model = wrapper._mark_composite_model = anything
    wrapper.get_language_model = lambda self: self.language_model
    return {name: _vllm_capture(sandbox, find(name)) for name in registry}


def _vllm_capture(sandbox: Sandbox, target) -> Capture:
    if not isinstance(target, type):
        return None
    if not hasattr(target, "set_aux_hidden_state_layers"):
        return "refused"
    if _is_backend(target):
        return {"numbering": "as-given", "default_shift": 0, **_backend_reach(target), **_pipeline([target])}
    model = _build(target, sandbox.anything)
    names = ("get_eagle3_default_aux_hidden_state_layers", "get_eagle3_aux_hidden_state_layers")
    default = next((getattr(model, name) for name in names if hasattr(model, name)), tuple)

    def hook(ids: list[int] | None) -> None:
        model.set_aux_hidden_state_layers(ids or default())

    found = _capture(sandbox, model, "aux_hidden_state_layers", hook)
    return found | _pipeline(model.descendants()) if isinstance(found, dict) else found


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


def _capture(sandbox: Sandbox, model: Module, attribute: str, hook: Callable) -> Capture:
    def recorded(ids: list[int] | None) -> tuple[Module | None, set[int]]:
        """The part that keeps the list, and what was added to each id."""
        with suppress(Exception):
            hook(ids)
            decoder = next(part for part in reversed(model.descendants()) if vars(part).get(attribute))
            return decoder, {new - old for new, old in zip(getattr(decoder, attribute), ids or _DEFAULT, strict=True)}
        return None, set()

    decoder, default_shifts = recorded(None)
    if decoder and never_captures(sandbox, type(decoder)):
        return "refused"
    numbering = _NUMBERINGS.get(tuple(shift for ids in _TRIED for shift in recorded(ids)[1]))
    if len(default_shifts) != 1 or not numbering:
        return None
    ends = _backend_reach(type(decoder)) if _is_backend(type(decoder)) else reach(sandbox, type(decoder))
    return ends and {"numbering": numbering, "default_shift": default_shifts.pop(), **ends}
