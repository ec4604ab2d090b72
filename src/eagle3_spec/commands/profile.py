"""`profile`: write a profile from a good draft, so that later drafts can be held to it."""

from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.io.locate import SourceLike, locate
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.profiles import COUNTS_KEY
from eagle3_spec.rules.runner import check
from eagle3_spec.spec.config.models import ConfigV2
from eagle3_spec.spec.pointers import ABSENT, Place, lookup, replaced
from eagle3_spec.spec.schemas import DRAFT_2020_12

_OFF_UNLESS_STATED = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output", "tie_word_embeddings")


def profile_of(source: SourceLike, progress: Progress) -> dict[str, Any]:
    """It pins each key of the contract that the config states, the options that are off, and the parameter count."""
    location = locate(source)
    checked = check(location, Options(location.default_depth, progress=progress))
    checked.report.raise_for_errors()
    draft = checked.draft
    profile: dict[str, Any] = {"$schema": DRAFT_2020_12, "x-profile-version": 1}
    assert draft.parameters is not None
    profile[COUNTS_KEY] = {"total": draft.parameters.total}
    for place, rule in _pins(draft).items():
        _put(profile, place, rule, is_required="const" in rule and rule["const"] is not None)
    return profile


def _pins(draft: Checkpoint) -> dict[Place, dict[str, Any]]:
    parsed, spec = draft.parsed, draft.declared
    places = [*map(parsed.place, ConfigV2.model_fields), ("architectures",), ("speculators_model_type",), *spec.ids]
    # A list of ids is pinned with the object that holds it, if that is pinned.
    values = {place: lookup(parsed.data, place) for place in places if place[:-1] not in places}
    pins = {place: {"const": value} for place, value in values.items() if value is not ABSENT}
    for place in (parsed.place(flag) for flag in _OFF_UNLESS_STATED if not getattr(spec, flag)):
        pins[place] = {"enum": [False, None]}
    if spec.rope.kind == "default":
        pins.setdefault(parsed.place("rope_scaling"), {"const": None})
    if isinstance(stated := parsed.data.get("speculators_config"), dict):  # free, but synth needs one
        pins[("speculators_config",)] = {"default": replaced(stated, ("verifier", "name_or_path"), None)}
    return pins


def _put(schema: dict[str, Any], place: Place, rule: dict[str, Any], is_required: bool) -> None:
    for key in place:
        if is_required and key not in schema.setdefault("required", []):
            schema["required"].append(key)
        schema = schema.setdefault("properties", {}).setdefault(key, {})
    schema |= rule
