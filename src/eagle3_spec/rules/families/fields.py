"""Each config field on its own: its name, its type and its range."""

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
# A value of the wrong type in one of these makes transformers or the engine raise.
_TYPE_CHECKED = (
    *("architectures", "model_type", "dtype", "torch_dtype", "hidden_act", "rms_norm_eps", "initializer_range"),
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "draft_vocab_size", "target_hidden_size", "max_position_embeddings", "use_cache"),
    *("attention_bias", "mlp_bias", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("rope_theta", "rope_scaling", "rope_parameters", "layer_types", "attention_dropout", "pretraining_tp"),
)
_NAMED_FUNCTIONS = ("hidden_act", "rope_type", "type")


def _effect(run: Run, path: ConfigPath, is_checked: bool) -> Effect | Literal["none"]:
    """The engines fail on a value that they or transformers check. For other invalid values the effect is unknown."""
    if path[0] in run.draft.algorithm.record_keys:
        return "none"
    key = path[1] if path[0] == LAYER_KEY and len(path) > 1 else path[0]
    return "fails" if is_checked and key in _TYPE_CHECKED else "unreadable"


def _field_problem(run: Run, violation: Violation) -> Problem:
    name, key, path = dotted(violation.path), violation.path[-1], violation.path
    sizes = run.draft.algorithm.spec_class.size_fields()
    candidates = run.draft.layout.implied if run.draft.has_layout else []
    implied = next((item.value for item in candidates if item.field == key), None)
    evidence = "" if implied is None else f" The weights imply {key} {implied}."
    if path == ("architectures",) and violation.value in (ABSENT, None, []) and run.draft.complete_layout:
        name = show([run.draft.from_weights.portable_class])
        hint = f"Set architectures to {name}, the class that the tensors show."
        return Problem("architectures names no class.", hint, path, expected=name, effect="fails", fixable=True)
    if violation.value is ABSENT:
        typo = run.misspelling(path)
        hint = f"Rename {dotted(typo)} to {key}." if typo else f"Add {name} as it was in training."
        has_default = key in sizes and path == (key,) and run.draft.parsed.flat.model_type == "llama"
        effect = "none" if has_default else _effect(run, path, is_checked=key in ("architectures", "model_type"))
        message = f"{name} is missing.{evidence}"
        return Problem(message, hint, typo or path, expected=implied, actual="absent", effect=effect)
    fixable, actual = violation.correction is not ABSENT, show(violation.value)
    quoted = "the string " if isinstance(violation.value, str) else ""
    message = f"{name} is {quoted}{actual}, but should be {violation.requirement}.{evidence}"
    hint = f"Write the value that the draft was trained with. `eagle3-spec schema config/v2` describes {name}."
    if isinstance(violation.value, str) and key in _NAMED_FUNCTIONS:
        hint = (
            f"If the draft was trained with {actual}, leave it: no known engine serves it. If not, write what was used."
        )
    expected = violation.requirement
    if (right := violation.correction if fixable else implied) is not None:
        hint, expected = f"Write {show(right)} instead.", show(right)
    effect = _effect(run, path, violation.wrong_type or key in (*sizes, "max_position_embeddings", "initializer_range"))
    return Problem(message, hint, path, expected=expected, actual=actual, effect=effect, fixable=fixable)


@Rule("config-field", FAMILY, "error", "config", effect="unreadable")
def config_field(run: Run) -> Iterator[Problem]:
    """Required fields are present, and each field has the type and range that the schema gives.

    Why: transformers refuses a wrong type, and fills a missing size with that of a 7B Llama.
    Fix: Write the value that was used in training, as the config reference describes the field.
    """
    violations = run.draft.parsed.violations
    if len(absent := [item.path for item in violations if item.value is ABSENT]) > 2:
        message = f"{listing(map(dotted, absent), 8)} are missing."
        yield Problem(message, "Check that this is the draft's own, whole config.", absent[0], actual="absent")
        violations = [item for item in violations if item.value is not ABSENT]
    for violation in violations:
        yield _field_problem(run, violation)


@Rule("number-type", FAMILY, "error", "config", fixable=True)
def number_type(run: Run) -> Iterator[Problem]:
    """Integers are written without a decimal point, and rms_norm_eps and initializer_range with one.

    Why: To JSON Schema 4096.0 is an integer. transformers and the engines refuse it.
    Fix: Write 4096 for an integer, and 0.0 for a float.
    """
    reported = {violation.path for violation in run.draft.parsed.violations}
    for path, given, value in run.draft.parsed.mistyped_values():
        field = tuple(step for step in path if isinstance(step, str))
        if path in reported or field in reported:
            continue
        reported.add(field)
        kinds = "a float where an integer" if isinstance(given, float) else "an integer where a float"
        message = f"{dotted(path)} is {show(given)}: {kinds} is needed."
        hint = f"Write {show(value)}" + (", and the other items likewise." if field != path else ".")
        severity: Severity | None = "warning" if path[0] in run.draft.algorithm.record_keys else None
        effect = _effect(run, path, is_checked=True)
        yield Problem(message, hint, path, expected=show(value), actual=show(given), severity=severity, effect=effect)


@Rule("near-miss-key", FAMILY, "warning", "config")
def near_miss_key(run: Run) -> Iterator[Problem]:
    """No unknown key looks like a misspelt or misplaced known one.

    Why: Unknown keys are ignored, so a typing error silently leaves the default in force.
    Fix: If training used its value, rename or move the key. If it is meant as it stands, ignore this rule.
    """
    parsed = run.draft.parsed
    missing = {violation.path for violation in parsed.violations if violation.value is ABSENT}
    for miss in near_misses(parsed.model, parsed.data):
        if (*miss.path[:-1], miss.intended) not in missing:
            message = f"{dotted(miss.path)} is not a known key, and nothing reads it. Did you mean {miss.intended}?"
            hint = f"If the draft was trained with this value, rename it to {miss.intended}. If not, remove it."
            yield Problem(message, hint, miss.path, expected=miss.intended, actual=miss.path[-1])


def is_local_path(value: object) -> bool:
    return isinstance(value, str) and _LOCAL_PATH.match(value) is not None


@Rule("local-path", FAMILY, "warning", "config")
def local_path(run: Run) -> Iterator[Problem]:
    """No value is a path on the machine that trained the draft.

    Why: It publishes names of people and systems, and speculators fails to load if its verifier path is gone.
    Fix: Put the Hub id there, or remove the key. `eagle3-spec fix --target hf://org/name` does that for a verifier.
    """
    values = walk(run.draft.parsed.data)
    # $schema points an editor at a local file, and no engine reads it.
    paths = ((path, value) for path, value in values if is_local_path(value) and path != ("$schema",))
    for path, value in islice(paths, 10):
        message = f"{clip(dotted(path))} holds a local path, {show(value)}."
        yield Problem(
            message,
            "Put the model's Hub id there, or remove the key.",
            path,
            actual=show(value),
            fixable=path[-1] == "_name_or_path",
        )
