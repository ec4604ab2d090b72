"""Rules about single config fields: their names, types and ranges."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal

from eagle3_spec.engines.issues import Effect
from eagle3_spec.report.validation import Severity
from eagle3_spec.rules.context import Run
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.config.formats import LAYER_KEY
from eagle3_spec.spec.config.parse import Violation, near_misses
from eagle3_spec.spec.paths import ABSENT, ConfigPath, dotted, walk
from eagle3_spec.wording import clip, listing, show

FAMILY = Family("fields", part_of=("config",))
_LOCAL_PATH = re.compile(r"(/|~/|\.{1,2}[/\\]|[A-Za-z]:[/\\]|\\\\|file://)[^\s/\\]")
_MAX_LOCAL_PATHS = 10
# transformers or the engine crashes if one of these keys has a value of the wrong type.
_TYPE_CHECKED_KEYS = (
    *("architectures", "model_type", "dtype", "torch_dtype", "hidden_act", "rms_norm_eps", "initializer_range"),
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "draft_vocab_size", "target_hidden_size", "max_position_embeddings", "use_cache"),
    *("attention_bias", "mlp_bias", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("rope_theta", "rope_scaling", "rope_parameters", "layer_types", "attention_dropout", "pretraining_tp"),
)
# These keys name a function. An unknown name may be a typo, or a function that the engines do not have.
_FUNCTION_KEYS = ("hidden_act", "rope_type", "type")


@Rule("config-field", FAMILY, "error", "config", effect="unreadable")
def config_field(run: Run) -> Iterator[Problem]:
    """Checks that required config fields are present, and that every field has a valid type and value.

    Why: transformers rejects a value of the wrong type, and replaces a missing size with the size of a 7B Llama.
    Fix: Set the field to the value that was used in training. The config reference describes each field.
    """
    violations = run.draft.parsed.violations
    missing = [violation.path for violation in violations if violation.value is ABSENT]
    if len(missing) > 2:
        message = f"{listing(map(dotted, missing), 8)} are missing."
        hint = "Check that this file is the draft's config, and that it is complete."
        yield Problem(message, hint, missing[0], actual="absent")
        violations = [violation for violation in violations if violation.value is not ABSENT]
    for violation in violations:
        has_no_class = violation.path == ("architectures",) and violation.value in (ABSENT, None, [])
        if has_no_class and run.draft.complete_layout:  # the tensors then show which class is right
            expected = show([run.draft.from_weights.portable_class])
            message = "architectures is missing or empty."
            hint = f"Set architectures to {expected}, the class that matches the draft's tensors."
            yield Problem(message, hint, violation.path, expected=expected, effect="fails", fixable=True)
        elif violation.value is ABSENT:
            yield _missing_field(run, violation.path)
        else:
            yield _invalid_field(run, violation)


def _missing_field(run: Run, path: ConfigPath) -> Problem:
    key = path[-1]
    implied, evidence = _value_from_weights(run, key)
    typo = run.misspelling(path)
    hint = f"Rename {dotted(typo)} to {key}." if typo else f"Add {dotted(path)} with the value used in training."
    is_size = key in run.draft.algorithm.spec_class.size_fields()
    # transformers uses Llama's default for a missing size. Each engine's code then checks the tensors against that.
    has_default = is_size and path == (key,) and run.draft.parsed.flat.model_type == "llama"
    effect = "none" if has_default else _effect(run, path, is_rejected=key in ("architectures", "model_type"))
    message = f"{dotted(path)} is missing.{evidence}"
    return Problem(message, hint, typo or path, expected=implied, actual="absent", effect=effect)


def _invalid_field(run: Run, violation: Violation) -> Problem:
    name = dotted(violation.path)
    key = violation.path[-1]
    actual = show(violation.value)
    is_string = isinstance(violation.value, str)
    described = f"the string {actual}" if is_string else actual
    implied, evidence = _value_from_weights(run, key)
    message = f"{name} is {described}, but should be {violation.requirement}.{evidence}"

    fixable = violation.correction is not ABSENT
    correct_value = violation.correction if fixable else implied
    expected = violation.requirement if correct_value is None else show(correct_value)
    if correct_value is not None:
        hint = f"Set {name} to {expected}."
    elif is_string and key in _FUNCTION_KEYS:
        hint = f"Set {name} to the value that was used in training. If that was {actual}, no known engine can serve it."
    else:
        schema = f"`eagle3-spec schema {run.draft.algorithm.schema}`"
        hint = f"Set {name} to the value that was used in training. {schema} describes the field."
    range_checked_keys = (*run.draft.algorithm.spec_class.size_fields(), "max_position_embeddings", "initializer_range")
    effect = _effect(run, violation.path, is_rejected=violation.wrong_type or key in range_checked_keys)
    return Problem(message, hint, violation.path, expected=expected, actual=actual, effect=effect, fixable=fixable)


def _value_from_weights(run: Run, key: str | int) -> tuple[int | None, str]:
    """Return the value that the tensors' shapes imply for a key, if any, and a sentence that says so."""
    implied_values = run.draft.layout.implied if run.draft.has_layout else []
    for implied in implied_values:
        if implied.field == key:
            return implied.value, f" The weights imply {key} {implied.value}."
    return None, ""


def _effect(run: Run, path: ConfigPath, is_rejected: bool) -> Effect | Literal["none"]:
    """Return an invalid value's effect. `is_rejected` says if such a mistake is fatal in `_TYPE_CHECKED_KEYS`."""
    if path[0] in run.draft.algorithm.informational_keys:  # these only record how the draft was trained
        return "none"
    key = path[1] if path[0] == LAYER_KEY and len(path) > 1 else path[0]  # speculators nests the layer's keys
    return "fails" if is_rejected and key in _TYPE_CHECKED_KEYS else "unreadable"


@Rule("number-type", FAMILY, "error", "config", fixable=True)
def number_type(run: Run) -> Iterator[Problem]:
    """Checks that integers are written without a decimal point, and floats with one.

    The floats that need a decimal point are rms_norm_eps and initializer_range.

    Why: JSON Schema accepts 4096.0 as an integer, but transformers and the engines reject it.
    Fix: Write an integer as 4096, and a float as 0.0.
    """
    reported = {violation.path for violation in run.draft.parsed.violations}
    for path, written, correct in run.draft.parsed.mistyped_values():
        field = tuple(step for step in path if isinstance(step, str))  # without list indices, to report a list once
        if path in reported or field in reported:
            continue
        reported.add(field)
        needed = "an integer" if isinstance(written, float) else "a float"
        message = f"{dotted(path)} is {show(written)}, but must be written as {needed}."
        hint = f"Change it to {show(correct)}" + ("." if field == path else ", and change the list's other items too.")
        severity: Severity | None = "warning" if path[0] in run.draft.algorithm.informational_keys else None
        effect = _effect(run, path, is_rejected=True)
        yield Problem(
            message, hint, path, expected=show(correct), actual=show(written), severity=severity, effect=effect
        )


@Rule("near-miss-key", FAMILY, "warning", "config")
def near_miss_key(run: Run) -> Iterator[Problem]:
    """Checks that no config key looks misspelt or misplaced.

    Why: The engines ignore unknown keys, so after a typo they silently use the default value.
    Fix: If the draft was trained with this value, rename or move the key. If the key is intended, ignore this rule.
    """
    parsed = run.draft.parsed
    missing = {violation.path for violation in parsed.violations if violation.value is ABSENT}
    for miss in near_misses(parsed.model, parsed.data):
        if (*miss.path[:-1], miss.intended) not in missing:  # otherwise config-field reports the typo
            message = f"{dotted(miss.path)} is not a known key, so it has no effect. Did you mean {miss.intended}?"
            hint = f"Rename the key to {miss.intended} if the draft was trained with this value. Otherwise remove it."
            yield Problem(message, hint, miss.path, expected=miss.intended, actual=miss.path[-1])


def is_local_path(value: object) -> bool:
    return isinstance(value, str) and _LOCAL_PATH.match(value) is not None


@Rule("local-path", FAMILY, "warning", "config")
def local_path(run: Run) -> Iterator[Problem]:
    """Checks that the config contains no paths from the training machine.

    Why: A published path reveals the names of users and systems. The speculators library also fails to load a draft
    whose verifier path does not exist.
    Fix: Replace the path with the model's Hub id, or remove the key. For a verifier path, you can run
    `eagle3-spec fix --target hf://org/name`.
    """
    values = walk(run.draft.parsed.data)
    # $schema points an editor at a local file, and no engine reads it.
    local_paths = ((path, value) for path, value in values if is_local_path(value) and path != ("$schema",))
    for path, value in islice(local_paths, _MAX_LOCAL_PATHS):
        message = f"{clip(dotted(path))} is a local path: {show(value)}."
        hint = "Replace the path with the model's Hub id, or remove the key."
        yield Problem(message, hint, path, actual=show(value), fixable=path[-1] == "_name_or_path")
