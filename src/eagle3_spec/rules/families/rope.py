"""Rules about the rotary position embedding (RoPE) settings."""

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
_COPY_FROM_TRAINING = "Copy the RoPE settings from the config that the draft was trained with."
SET_ROPE_THETA = "Set rope_theta to the value that the draft was trained with."


@Rule("rope-conflict", FAMILY, "error", "config", effect="degrades")
def rope_conflict(run: Run) -> Iterator[Problem]:
    """Checks that the old and the new RoPE keys agree.

    The old keys are rope_theta and rope_scaling, and the new key is rope_parameters. If rope_scaling is set, it
    replaces all of rope_parameters, so no setting may be only in rope_parameters.

    Why: Older engine releases read the old keys, and newer ones read rope_parameters. A wrong RoPE base lowers
    acceptance without an error.
    Fix: Put the values from training in both the old and the new keys.
    """
    parsed = run.draft.parsed
    settings = _values_by_setting(parsed)
    rope_types = settings.get("rope_type", {})
    types_differ = len(set(rope_types.values())) > 1
    # If the types differ, their other settings cannot be compared.
    compared = [rope_types] if types_differ else list(settings.values())
    for values in compared:
        if conflict := first_conflict(values):
            (first_path, first_value), (path, value) = conflict
            message = f"{dotted(path)} is {show(value)}, but {dotted(first_path)} is {show(first_value)}."
            hint = "Set both keys to the value that the draft was trained with."
            yield Problem(message, hint, path, expected=show(first_value), actual=show(value))
    objects = _rope_objects(parsed)
    if len(objects) < 2 or types_differ:
        return
    only_in_parameters = [key for key, paths in settings.items() if all("rope_parameters" in path for path in paths)]
    # Losing a value does no harm if it equals the default.
    is_default = {
        "rope_type": kind_of(objects["rope_parameters"]) == "default",
        "rope_theta": objects["rope_parameters"].rope_theta == DEFAULT_THETA,
    }
    if lost := [key for key in only_in_parameters if not is_default.get(key)]:
        message = f"rope_scaling replaces all of rope_parameters, so {listing(lost)} in rope_parameters would be lost."
        hint = "Put the values that the draft was trained with in both rope_scaling and rope_parameters."
        yield Problem(message, hint, parsed.path_of("rope_parameters", lost[0]))


def _rope_objects(parsed: ParsedConfig) -> dict[str, RopeConfig]:
    """Return rope_scaling and rope_parameters, leaving out one that is missing or empty."""
    objects = {key: getattr(parsed.flat, key) for key in ROPE_OBJECTS}
    return {key: options for key, options in objects.items() if options and options.model_fields_set}


def _values_by_setting(parsed: ParsedConfig) -> dict[str, dict[ConfigPath, object]]:
    """Map each RoPE setting to the config paths that set it, and their values. The path with priority is first."""
    settings: dict[str, dict[ConfigPath, object]] = {}
    for object_key, options in _rope_objects(parsed).items():
        for key, value in options.model_dump(exclude_unset=True, exclude_none=True).items():
            is_type = key in ("rope_type", "type")  # two names for one setting, whose value mrope means no scaling
            values = settings.setdefault("rope_type" if is_type else key, {})
            values[parsed.path_of(object_key, key)] = "default" if is_type and value == "mrope" else value
    for key in ALSO_AT_TOP_LEVEL:
        if (value := getattr(parsed.flat, key)) is not None:
            settings.setdefault(key, {})[parsed.path_of(key)] = value
    return settings


@Rule("rope-settings", FAMILY, "error", "config", effect="fails", engine_topic="mrope")
def rope_settings(run: Run) -> Iterator[Problem]:
    """Checks that the RoPE settings are complete and fit the attention heads.

    Each RoPE type must have the keys that it needs, and the number of rotated dimensions per head must be even.

    Why: Otherwise transformers or the engine crashes, or silently leaves out the RoPE scaling.
    Fix: Copy all the RoPE settings from the config that the draft was trained with.
    """
    spec = run.spec_from_config(*ROPE_OBJECTS, "rope_theta", "partial_rotary_factor")
    rope = spec.rope
    path = run.draft.parsed.path_of(active_key(run.draft.parsed.flat))
    if missing := [key for key in NEEDED_KEYS.get(rope.kind, ()) if getattr(rope.options, key) is None]:
        message = f"{dotted(path)} is missing {listing(missing)}, which the RoPE type {rope.kind} needs."
        yield Problem(message, _COPY_FROM_TRAINING, path)
    elif rope.kind == "llama3" and (rope.options.high_freq_factor or 0) < (rope.options.low_freq_factor or 0):
        message = f"In {dotted(path)}, high_freq_factor is smaller than low_freq_factor."
        yield Problem(message, _COPY_FROM_TRAINING, (*path, "high_freq_factor"), effect="degrades")
    elif (rope.options.factor or 1) != 1 and not rope.options.model_fields_set & {"rope_type", "type"}:
        message = f"{dotted(path)} has a factor but no rope_type, so transformers 5 silently applies no scaling."
        yield Problem(message, _COPY_FROM_TRAINING, path, effect="degrades")
    theta_paths = [(*path, "rope_theta")]
    if "rope_theta" in spec.defaulted:  # a null at the top level matters only if no other key sets the base
        theta_paths.append(spec.path_of("rope_theta"))
    if null_paths := [theta_path for theta_path in theta_paths if lookup(run.draft.parsed.data, theta_path) is None]:
        message = f"{dotted(null_paths[0])} is null, which makes the engines crash."
        yield Problem(message, _COPY_FROM_TRAINING, null_paths[0], expected="a number", actual="null")
    yield from _check_rotary_width(run, path)


def _check_rotary_width(run: Run, path: ConfigPath) -> Iterator[Problem]:
    """Check the number of rotated dimensions per head, and the lists whose length or sum depends on it."""
    spec = run.spec_from_config("head_dim", "hidden_size", "num_attention_heads", "qk_rope_head_dim")
    options = spec.rope.options
    width = spec.rotary_width
    if width % 2 or not width:
        if not run.errors_from("head-size"):
            field = "qk_rope_head_dim" if spec.mla else "head_dim"
            message = f"With this {field}, RoPE rotates {width} dimensions of each head, but needs them in pairs."
            hint = f"Check {field} and partial_rotary_factor."
            yield Problem(message, hint, spec.path_of(field), expected="even", actual=width)
        return
    frequencies = width // 2
    if spec.rope.kind == "longrope":
        for key in NEEDED_KEYS["longrope"]:
            if (factors := getattr(options, key)) is not None and len(factors) != frequencies:
                message = f"{key} has {len(factors)} entries, but needs one for each of {frequencies} RoPE frequencies."
                yield Problem(message, _COPY_FROM_TRAINING, (*path, key), expected=frequencies, actual=len(factors))
    if not options.mrope_section:
        return
    mrope_path = (*path, "mrope_section")
    if (total := sum(options.mrope_section)) != frequencies:
        message = f"mrope_section adds up to {total}, but there are {frequencies} RoPE frequencies. vLLM rejects that."
        yield Problem(message, _COPY_FROM_TRAINING, mrope_path, expected=frequencies, actual=total, severity="warning")
    elif not (run.draft.target and run.draft.target.reads_images):
        message = "mrope_section has no effect on text, and some vLLM releases reject a draft that sets it."
        hint = "Remove mrope_section unless the draft was trained on images."
        yield Problem(message, hint, mrope_path, severity="note")


@Rule("rope-default", FAMILY, "note", "config")
def rope_default(run: Run) -> Iterator[Problem]:
    """Checks that the config sets the RoPE base, rope_theta.

    If you give a target, the rule target-rope reports this instead.

    Why: Without rope_theta, the engines use 10000. The files do not show whether the trainer used that value too.
    Fix: Set rope_theta to the value that the draft was trained with.
    """
    spec = run.spec_from_config("rope_theta", *ROPE_OBJECTS)
    if "rope_theta" in spec.defaulted and not run.errors_from("rope") and run.options.target is None:
        message = f"The config has no rope_theta, so the engines use {DEFAULT_THETA:g}."
        yield Problem(message, SET_ROPE_THETA, spec.path_of("rope_theta"))
