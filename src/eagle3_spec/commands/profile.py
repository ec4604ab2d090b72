"""`profile`: write a profile from a good draft, so that later drafts can be held to it."""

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

# Serving does not depend on these, or takes the target's.
_FREE = (
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "use_cache"),
)


def profile_of(source: SourceLike, progress: Progress, ignore: Iterable[str] = ()) -> dict[str, Any]:
    """It pins the parameter count, and each key of the contract to its value or else to its default."""
    location = locate(source)
    checked = check(location, Options(location.default_depth, ignore=ignored_rules(ignore), progress=progress))
    checked.report.raise_for_errors()
    draft = checked.draft
    profile: dict[str, Any] = {"$schema": DRAFT_2020_12, "x-profile-version": 1}
    assert draft.parameters is not None
    profile[COUNTS_KEY] = {"total": draft.parameters.total}
    for path, rule in _pins(draft).items():
        _put(profile, path, rule, is_required="const" in rule)
    return profile


def _pins(draft: Checkpoint) -> dict[ConfigPath, dict[str, Any]]:
    parsed, spec = draft.parsed, draft.from_config
    # Of the two keys for the dtype, transformers writes one or the other.
    free = {*_FREE, *spec.algorithm.record_keys, *{"dtype", "torch_dtype"} - {spec.path_of("dtype")[-1]}}
    pins: dict[ConfigPath, dict[str, Any]] = {}
    for key, field in type(parsed.flat).model_fields.items():
        default = getattr(spec, key, None if field.is_required() else field.get_default())
        if key not in free:
            pins[spec.path_of(key) if key == "dtype" else parsed.path_of(key)] = {
                "enum": list(dict.fromkeys([None, default]))
            }
    own = [path for path in (("architectures",), ("speculators_model_type",), *spec.ids) if path[:-1] not in pins]
    values = {path: lookup(parsed.data, path) for path in (*pins, *own)}
    pins |= {path: {"const": value} for path, value in values.items() if value not in (ABSENT, None)}
    if isinstance(stated := parsed.data.get("speculators_config"), dict):  # free, but synth needs one
        pins[("speculators_config",)] = {"default": replaced(stated, VERIFIER_NAME[1:], None)}
    return pins


def _put(schema: dict[str, Any], path: ConfigPath, rule: dict[str, Any], is_required: bool) -> None:
    for key in path:
        if is_required and key not in schema.setdefault("required", []):
            schema["required"].append(key)
        schema = schema.setdefault("properties", {}).setdefault(key, {})
    schema |= rule
