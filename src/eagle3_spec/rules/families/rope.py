"""The rotary position settings."""

from collections.abc import Iterator

from eagle3_spec.rules.context import Run
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.config.models import RopeConfig
from eagle3_spec.spec.config.parse import ParsedConfig
from eagle3_spec.spec.paths import ConfigPath, dotted, first_conflict, lookup
from eagle3_spec.spec.rope import ALSO_AT_TOP_LEVEL, NEEDED_KEYS, ROPE_OBJECTS, active_key, kind_of
from eagle3_spec.spec.settings import DEFAULT_THETA
from eagle3_spec.wording import listing, show

_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
FAMILY = Family("rope", part_of=("config",), keys=_KEYS)
_BOTH = "Put the value that the draft was trained with in both places."


def _objects(parsed: ParsedConfig) -> dict[str, RopeConfig]:
    objects = {key: getattr(parsed.flat, key) for key in ROPE_OBJECTS}
    return {key: options for key, options in objects.items() if options and options.model_fields_set}


def _statements(parsed: ParsedConfig) -> dict[str, dict[ConfigPath, object]]:
    """Each setting, with every place that states it. The one that wins comes first."""
    found: dict[str, dict[ConfigPath, object]] = {}
    for name, options in _objects(parsed).items():
        for key, value in options.model_dump(exclude_unset=True, exclude_none=True).items():
            is_kind = key in ("rope_type", "type")
            setting = found.setdefault("rope_type" if is_kind else key, {})
            setting[parsed.path_of(name, key)] = "default" if is_kind and value == "mrope" else value
    for key in ALSO_AT_TOP_LEVEL:
        if (value := getattr(parsed.flat, key)) is not None:
            found.setdefault(key, {})[parsed.path_of(key)] = value
    return found


@Rule("rope-conflict", FAMILY, "error", "config", effect="degrades")
def rope_conflict(run: Run) -> Iterator[Problem]:
    """The two spellings of RoPE agree, and rope_scaling does not hide a setting of rope_parameters.

    Why: Old engines read rope_theta and rope_scaling, new ones rope_parameters. A wrong base fails silently.
    Fix: Put the trained values in both spellings.
    """
    statements = _statements(run.draft.parsed)
    kinds = statements.get("rope_type", {})
    mixed = len(set(kinds.values())) > 1  # if the types differ, only that is reported
    for stated in [kinds] if mixed else statements.values():
        if conflict := first_conflict(stated):
            (first, winner), (path, value) = conflict
            message = f"{dotted(path)} is {show(value)}, but {dotted(first)} is {show(winner)}."
            yield Problem(message, _BOTH, path, expected=show(winner), actual=show(value))
    if len(objects := _objects(run.draft.parsed)) < 2 or mixed:
        return
    only_there = [key for key, stated in statements.items() if all("rope_parameters" in path for path in stated)]
    harmless = {
        "rope_type": kind_of(objects["rope_parameters"]) == "default",
        "rope_theta": objects["rope_parameters"].rope_theta == DEFAULT_THETA,
    }
    if hidden := [key for key in only_there if not harmless.get(key)]:
        message = f"rope_scaling replaces rope_parameters whole, so {listing(hidden)} in the latter would be lost."
        yield Problem(message, _BOTH, run.draft.parsed.path_of("rope_parameters", hidden[0]))


@Rule("rope-settings", FAMILY, "error", "config", effect="fails", explains="mrope")
def rope_settings(run: Run) -> Iterator[Problem]:
    """The RoPE type has the keys that it needs, and the rotating channels come in pairs.

    Why: transformers or the engine raises otherwise, or the scaling is silently left out.
    Fix: Copy the whole RoPE object from the training config.
    """
    spec = run.spec_from_config(*ROPE_OBJECTS, "rope_theta", "partial_rotary_factor")
    rope, path = spec.rope, run.draft.parsed.path_of(active_key(run.draft.parsed.flat))
    hint = "Copy the RoPE settings from the config that the draft was trained with."
    if lacking := [key for key in NEEDED_KEYS.get(rope.kind, ()) if getattr(rope.options, key) is None]:
        yield Problem(f"RoPE of type {rope.kind} needs {listing(lacking)} in {dotted(path)}.", hint, path)
    elif rope.kind == "llama3" and (rope.options.high_freq_factor or 0) < (rope.options.low_freq_factor or 0):
        message = f"In {dotted(path)}, high_freq_factor is below low_freq_factor."
        yield Problem(message, hint, (*path, "high_freq_factor"), effect="degrades")
    elif (rope.options.factor or 1) != 1 and not rope.options.model_fields_set & {"rope_type", "type"}:
        message = f"{dotted(path)} has a factor but no rope_type, so transformers 5 silently scales nothing."
        yield Problem(message, hint, path, effect="degrades")
    bases = [(*path, "rope_theta"), *([spec.path_of("rope_theta")] if "rope_theta" in spec.defaulted else [])]
    if null := next((base for base in bases if lookup(run.draft.parsed.data, base) is None), None):
        message = f"{dotted(null)} is null, which the engines fail on."
        yield Problem(message, hint, null, expected="a number", actual="null")
    yield from _width_problems(run, path, hint)


def _width_problems(run: Run, path: ConfigPath, hint: str) -> Iterator[Problem]:
    spec = run.spec_from_config("head_dim", "hidden_size", "num_attention_heads", "qk_rope_head_dim")
    options, width = spec.rope.options, spec.rotary_width
    if width % 2 or not width:
        if not run.errors_from("head-size"):
            field = "qk_rope_head_dim" if spec.mla else "head_dim"
            message = f"With this {field}, {width} channels of a head rotate, but RoPE needs them in pairs."
            hint = f"Check {field} and partial_rotary_factor."
            yield Problem(message, hint, spec.path_of(field), expected="even", actual=width)
        return
    for key in NEEDED_KEYS["longrope"] if spec.rope.kind == "longrope" else ():
        if (factors := getattr(options, key)) is not None and len(factors) != width // 2:
            message = f"{key} has {len(factors)} entries, for {width // 2} frequencies."
            yield Problem(message, hint, (*path, key), expected=width // 2, actual=len(factors))
    if options.mrope_section and (total := sum(options.mrope_section)) != width // 2:
        message = f"mrope_section sums to {total}, for {width // 2} frequencies. vLLM refuses that."
        yield Problem(message, hint, (*path, "mrope_section"), expected=width // 2, actual=total, severity="warning")
    elif options.mrope_section and not (run.draft.target and run.draft.target.reads_images):
        message = "mrope_section has no effect on text, and some releases of vLLM refuse a draft that has it."
        hint = "Remove mrope_section unless the draft was trained on images."
        yield Problem(message, hint, (*path, "mrope_section"), severity="note")


@Rule("rope-default", FAMILY, "note", "config")
def rope_default(run: Run) -> Iterator[Problem]:
    """The config states its RoPE base. With a target, target-rope says more.

    Why: Without one the engines use 10000. That is right only if the trainer did too, which no file shows.
    Fix: State rope_theta.
    """
    spec = run.spec_from_config("rope_theta", *ROPE_OBJECTS)
    if "rope_theta" in spec.defaulted and not run.errors_from("rope") and run.options.target is None:
        message = f"There is no rope_theta, so the engines use {DEFAULT_THETA:g}."
        yield Problem(message, "State the base that the draft was trained with.", spec.path_of("rope_theta"))
