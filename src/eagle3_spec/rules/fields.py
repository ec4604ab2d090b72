"""Each config field on its own: is it known, and of the right type and range?"""

import re
from collections.abc import Iterator
from itertools import islice

from eagle3_spec.rules.registry import Problem, Skipped, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.spec.config import ConfigV1
from eagle3_spec.spec.keys import near_misses
from eagle3_spec.spec.parse import Violation, violations_of
from eagle3_spec.spec.pointers import ABSENT, Place, dotted, lookup, walk
from eagle3_spec.wording import clip, listing, show

_STRICT_FLOATS = ("rms_norm_eps", "initializer_range")
_LOCAL_PATH = re.compile(r"(/|~/|\.{1,2}[/\\]|[A-Za-z]:[/\\]|\\\\|file://)[^\s/\\]")
# Keys that the engines read in one of the two places only.
_TOP_LEVEL_ONLY = ("fc_norm", "norm_output", "norm_before_residual", "draft_vocab_size")


def _field_problem(run: Run, violation: Violation) -> Problem:
    name, layout = dotted(violation.place), run.checkpoint.layout
    implied = (
        next((item.value for item in layout.implied if item.field == violation.place[-1]), None) if layout else None
    )
    evidence = "" if implied is None else f" The weights imply {violation.place[-1]} {implied}."
    if violation.value is ABSENT:
        typo = run.misspelling(violation.place)
        hint = f"Rename {dotted(typo)} to {violation.place[-1]}." if typo else f"Add {name} as it was in training."
        return Problem(
            f"{name} is missing.{evidence}", hint, typo or violation.place, expected=implied, actual="absent"
        )
    meant = implied if violation.meant is ABSENT else violation.meant
    hint = (
        f"Correct {name}. `eagle3-spec schema config/v2` describes it."
        if meant is None
        else f"Write {show(meant)} there."
    )
    quoted = "the string " if isinstance(violation.value, str) else ""
    message = f"{name} is {quoted}{show(violation.value)}, but should {violation.demand}.{evidence}"
    expected = violation.demand.removeprefix("be ") if meant is None else show(meant)
    return Problem(message, hint, violation.place, expected=expected, actual=show(violation.value))


@rule("config-field", "error", "config")
def config_field(run: Run) -> Iterator[Problem]:
    """Required fields are present, and each field has the type and range that the schema gives.

    Why: transformers refuses a wrong type, and fills a missing size with that of a 7B Llama.
    Mend: Correct the field, as the config reference describes it.
    """
    violations = run.parsed.violations
    if len(absent := [item.place for item in violations if item.value is ABSENT]) > 2:
        message = f"{listing(map(dotted, absent), 8)} are missing."
        yield Problem(message, "Check that this is the draft's own, whole config.", absent[0], actual="absent")
        violations = [item for item in violations if item.value is not ABSENT]
    for violation in violations:
        yield _field_problem(run, violation)


@rule("number-type", "error", "config")
def number_type(run: Run) -> Iterator[Problem]:
    """Integers are written without a decimal point, and rms_norm_eps and initializer_range with one.

    Why: To JSON Schema 4096.0 is an integer. transformers and the engines refuse it.
    Mend: Write 4096 for an integer, and 0.0 for a float.
    """
    read = run.parsed.model.model_dump(exclude_unset=True, exclude={"quantization_config"})
    faulted = {violation.place for violation in run.parsed.violations}
    reported: set[Place] = set()
    for place, value in walk(read):
        given = lookup(run.parsed.data, place)
        float_for_int = type(value) is int and type(given) is float
        field = tuple(step for step in place if isinstance(step, str))
        if place in faulted or field in reported:
            continue
        if float_for_int or (type(given) is int and place[-1] in _STRICT_FLOATS):
            reported.add(field)
            kinds = "a float where an integer" if float_for_int else "an integer where a float"
            yield Problem(
                f"{dotted(place)} is {show(given)}: {kinds} is needed.",
                f"Write {show(value)}" + (", and the other items likewise." if field != place else "."),
                place,
                expected=show(value),
                actual=show(given),
                severity="warning" if place == ("step_num",) else None,  # nothing reads it
            )


@rule("contract-version", "error", "config")
def contract_version(run: Run) -> Iterator[Problem]:
    """The config meets the contract named with `--contract`.

    Why: Older engines load only the classic form, v1, and silently skip what v2 adds.
    Mend: Train a classic draft, or ask for v2.
    """
    if run.options.contract is None:
        raise Skipped("no contract was named")
    if run.options.contract == "v2":
        return
    hint = "Pass --contract v2, unless the draft was meant to be a classic one."
    if run.parsed.nested:
        yield Problem("The speculators layout is outside contract v1.", hint, ("speculators_config",))
        return
    faulted = {violation.place[0] for violation in run.parsed.violations}
    for item in violations_of(ConfigV1, run.parsed.data):
        if item.place[0] not in faulted:
            message = f"{dotted(item.place)} is {show(item.value)}, but under contract v1 should {item.demand}."
            yield Problem(message, hint, item.place, expected=item.demand.removeprefix("be "), actual=show(item.value))


@rule("near-miss-key", "warning", "config")
def near_miss_key(run: Run) -> Iterator[Problem]:
    """No unknown key looks like a misspelt or misplaced known one.

    Why: Unknown keys are ignored, so a typing error silently leaves the default in force.
    Mend: Rename or move the key. If it is meant as it stands, ignore this rule.
    """
    parsed = run.parsed
    missing = {violation.place for violation in parsed.violations if violation.value is ABSENT}
    for miss in near_misses(parsed.model, parsed.data):
        if (*miss.place[:-1], miss.meant) not in missing:
            message = f"{dotted(miss.place)} is not a known key, and nothing reads it. Did you mean {miss.meant}?"
            yield Problem(
                message, f"Rename it to {miss.meant}.", miss.place, expected=miss.meant, actual=miss.place[-1]
            )
    homes: dict[Place, Place] = {("eagle_config", key): (key,) for key in _TOP_LEVEL_ONLY}
    homes[("use_aux_hidden_state",)] = ("eagle_config", "use_aux_hidden_state")
    for place, home in homes.items():
        given = lookup(parsed.data, place)
        if given not in (ABSENT, None, getattr(run.declared, str(place[-1]))):
            yield Problem(f"No engine reads {dotted(place)} in that place.", f"Move it to {dotted(home)}.", place)


@rule("local-path", "warning", "config")
def local_path(run: Run) -> Iterator[Problem]:
    """No value is a path on the machine that trained the draft.

    Why: It publishes names of people and systems, and speculators fails to load if its verifier path is gone.
    Mend: Put the Hub id there, or remove the key.
    """
    paths = (
        (place, value) for place, value in walk(run.parsed.data) if isinstance(value, str) and _LOCAL_PATH.match(value)
    )
    for place, value in islice(paths, 10):
        message = f"{clip(dotted(place))} holds a local path, {show(value)}."
        yield Problem(message, "Put the model's Hub id there, or remove the key.", place, actual=show(value))
