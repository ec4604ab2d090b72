"""Rules that compare the draft with the user's expectations: a profile, or a parameter count."""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Blocked
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.profiles import Deviation
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.paths import ABSENT, dotted, pointer
from eagle3_spec.wording import clip, listing, show

FAMILY = Family("parameters")
_COUNT_NOUNS = {"total": "parameters", "weights": "weights", "vocab_maps": "entries in its vocabulary maps"}


@Rule("profile-mismatch", FAMILY, "error", "config")
def profile_mismatch(run: Run) -> Iterator[Problem]:
    """Checks that the config has the values that the profile given with `--profile` requires.

    Why: A draft can be valid, and still not be the one that you wanted to publish.
    Fix: Check that you gave the right draft and the right profile.
    """
    if (profile := run.options.profile) is None:
        raise Skipped("option", "no profile was given")
    reported = {error.finding.pointer for error in run.errors}
    deviations = profile.deviations(run.draft.parsed.data)
    unreported = [deviation for deviation in deviations if pointer(deviation.path) not in reported]
    for deviation in unreported:
        yield _deviation_problem(deviation, profile.name)
    if len(unreported) < len(deviations):
        raise Blocked("some of the profile's fields have other errors")


def _deviation_problem(deviation: Deviation, profile: str) -> Problem:
    name = clip(dotted(deviation.path)) or "The config"
    actual = "absent" if deviation.actual is ABSENT else show(deviation.actual)
    expected = None if deviation.expected is ABSENT else show(deviation.expected)
    requirement = f"requires {expected}" if expected else f"does not allow that: {deviation.reason}"
    message = f"{name} is {actual}, but the profile {profile} {requirement}."
    hint = "Check that you gave the right draft and the right profile."
    return Problem(message, hint, deviation.path, expected=expected, actual=actual)


@Rule("parameter-count", FAMILY, "error", "config")
def parameter_count(run: Run) -> Iterator[Problem]:
    """Checks that the draft has the expected number of parameters.

    The expected number comes from `--expect-parameters` or from the profile. It is compared with the count derived
    from the config, and with the count in the weights files.

    Why: This one number reveals an embedding table that was exported by accident, a missing map, or the wrong draft.
    Fix: Compare the parts of the count. The total includes d2t and t2d, like the total that the Hub shows.
    """
    options = run.options
    profile_counts = options.profile.counts if options.profile else {}
    expectations = [(part, number, "the profile") for part, number in profile_counts.items()]
    if options.expect_parameters is not None:
        expectations.insert(0, ("total", options.expect_parameters, "--expect-parameters"))
    if not expectations:
        raise Skipped("option", "no expected parameter count was given")
    # This is not done with `after=`, which would report the rule as blocked even when there is no count to check.
    if failed_rules := run.errors_from("profile-mismatch", "weights-imply", "flag-mismatch"):
        raise Blocked(f"{listing(failed_rules)} failed")
    spec = run.spec_from_config(*run.draft.from_config.size_fields())
    if (counts := run.draft.parameters) is None:
        raise Blocked("the parameters cannot be counted from this config")
    for part, expected, source in expectations:
        if (actual := getattr(counts, part)) == expected:
            continue
        if counts.assumed and source == "the profile" and expected - actual == spec.vocab_size * spec.hidden_size:
            raise Skipped("depth", "the profile counts an embedding table, and only the weights show if it is stored")
        difference = actual - expected
        noun = _COUNT_NOUNS[part]
        message = f"The draft has {actual:,} {noun}, but {source} requires {expected:,} ({difference:+,})."
        yield Problem(message, _count_hint(spec, difference), expected=expected, actual=actual)
        return
    if counts.stored not in (None, counts.total):
        if failed_rules := run.errors_from("tensors", "shapes", "map-missing"):
            raise Blocked(f"{failed_rules[0]} failed")
        extra = [tensor.name for tensor in run.draft.layout.unknown]
        message = f"The config gives the expected {counts.total:,} parameters, but the files contain {counts.stored:,}."
        hint = "Remove the extra tensors if the draft does not use them."
        yield Problem(message, hint, tensors=extra, expected=counts.total, actual=counts.stored)


def _count_hint(spec: DraftSpec, difference: int) -> str:
    parts_by_size = {
        spec.vocab_size * spec.hidden_size: "an embedding table",
        spec.vocab_size + spec.draft_vocab_size: "the two vocabulary maps (d2t and t2d)",
        spec.vocab_size: "t2d",
    }
    if part := parts_by_size.get(abs(difference)):
        return f"Check whether both counts include {part}. That would explain the difference exactly."
    return "Check that you gave the right draft and the right count."
