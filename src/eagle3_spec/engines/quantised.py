"""Which matrices of a quantised draft an engine leaves as they are. It quantises each that is not listed."""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import Issue
from eagle3_spec.spec.tensors.stored import FLOATS
from eagle3_spec.wording import listing

_MAX_PATTERN = 100


def ignore_key(settings: dict[str, Any]) -> str:
    """The key that lists the modules which are not quantised."""
    usual = "ignored_layers" if settings.get("quant_method") == "fp8" else "ignore"
    return next((key for key in (usual, "modules_to_not_convert", "exclude_modules") if settings.get(key)), usual)


def ignored_modules(settings: dict[str, Any]) -> list[str]:
    listed = settings.get(ignore_key(settings))
    return [str(name) for name in listed] if isinstance(listed, list) else []


def is_ignored(settings: dict[str, Any], module: str) -> bool:
    """As vLLM matches: exactly for fp8, by pattern for compressed-tensors, by part or wildcard for ModelOpt."""
    is_modelopt = "modelopt" in str(settings.get("quant_method", "modelopt"))
    for name in (name for name in ignored_modules(settings) if len(name) < _MAX_PATTERN):
        if name == module or (is_modelopt and (name in module or fnmatchcase(module, name))):
            return True
        with suppress(re.error, OverflowError):
            if name.startswith("re:") and re.match(name[3:], module):
                return True
    return False


def plain_matrices(draft: Checkpoint) -> list[str]:
    """The matrices that a quantised draft stores unquantised."""
    if not (draft.quantisation and draft.has_layout and draft.layout.scales):
        return []
    return [name for name, tensor in draft.layout.tensors.items() if tensor.dtype in FLOATS and len(tensor.shape) == 2]


def layer_issues(draft: Checkpoint) -> Iterator[Issue]:
    """Each engine has its own names for a draft's layers, so a list that mentions one decides nothing."""
    if not (plain := [name for name in plain_matrices(draft) if name.startswith("layers.")]):
        return
    names = listing(draft.layout.stored_names(plain), 1)
    if any(re.search(r"layers|midlayer|proj|attn|mlp", name) for name in ignored_modules(draft.quantisation)):
        yield Issue("unknown", f"may not know the unquantised {names} by the name that the config ignores")
    else:
        yield Issue("degrades", f"quantises every layer matrix, and so loads the plain {names} without a scale")
