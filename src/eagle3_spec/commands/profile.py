"""The `profile` command: record a valid draft's config as a JSON Schema that later drafts must match."""

from collections.abc import Iterable
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.io.locate import SourceLike, locate
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.profiles import COUNTS_KEY
from eagle3_spec.rules.runner import check
from eagle3_spec.rules.selection import ignored_rules
from eagle3_spec.spec.config.formats import VERIFIER_NAME
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup, replaced
from eagle3_spec.spec.schemas import DRAFT_2020_12

# A profile allows any value for these keys, because the engines ignore them or use the target's value.
_UNPINNED_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "use_cache"),
)


def profile_of(source: SourceLike, progress: Progress, ignore: Iterable[str] = ()) -> dict[str, Any]:
    """Validate a draft, and return a profile that pins its parameter count and its config values."""
    location = locate(source)
    result = check(location, Options(location.default_depth, ignore=ignored_rules(ignore), progress=progress))
    result.report.raise_for_errors()
    draft = result.draft
    profile: dict[str, Any] = {"$schema": DRAFT_2020_12, "x-profile-version": 1}
    assert draft.parameters is not None
    profile[COUNTS_KEY] = {"total": draft.parameters.total}
    for path, constraint in _constraints(draft).items():
        _add_constraint(profile, path, constraint)
    return profile


def _constraints(draft: Checkpoint) -> dict[ConfigPath, dict[str, Any]]:
    """Return the JSON Schema constraint for each config path.

    A key that the draft sets must keep its value. Any other known key must be absent, null or its default.
    """
    parsed = draft.parsed
    spec = draft.from_config
    # transformers writes either dtype or torch_dtype, depending on its version. Pin only the one that is in use.
    unused_dtype_keys = {"dtype", "torch_dtype"} - {spec.path_of("dtype")[-1]}
    unpinned = {*_UNPINNED_KEYS, *spec.algorithm.informational_keys, *unused_dtype_keys}
    constraints: dict[ConfigPath, dict[str, Any]] = {}
    for key, field in type(parsed.flat).model_fields.items():
        if key not in unpinned:
            path = spec.path_of(key) if key == "dtype" else parsed.path_of(key)
            default = getattr(spec, key, None if field.is_required() else field.get_default())
            constraints[path] = {"enum": list(dict.fromkeys([None, default]))}

    # A value that the draft sets is pinned exactly. That includes the class and the lists of layer ids, unless a list
    # is inside an object that is already pinned as a whole.
    class_and_id_paths = (("architectures",), ("speculators_model_type",), *spec.ids)
    without_pinned_parent = [path for path in class_and_id_paths if path[:-1] not in constraints]
    for path in (*constraints, *without_pinned_parent):
        if (value := lookup(parsed.data, path)) not in (ABSENT, None):
            constraints[path] = {"const": value}

    # speculators_config is only a default, for `synth`. The target's name is removed, because it may be a local path.
    if isinstance(speculators_config := parsed.data.get("speculators_config"), dict):
        constraints[("speculators_config",)] = {"default": replaced(speculators_config, VERIFIER_NAME[1:], None)}
    return constraints


def _add_constraint(schema: dict[str, Any], path: ConfigPath, constraint: dict[str, Any]) -> None:
    """Add a constraint to the schema. A key with a constant value becomes required, and so do its parents."""
    for key in path:
        if "const" in constraint and key not in schema.setdefault("required", []):
            schema["required"].append(key)
        schema = schema.setdefault("properties", {}).setdefault(key, {})
    schema |= constraint
