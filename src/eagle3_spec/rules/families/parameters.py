"""The draft against what the caller expects of it."""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Blocked
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.profiles import Deviation
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.paths import ABSENT, dotted, pointer
from eagle3_spec.wording import clip, listing, show

FAMILY = Family("parameters")
_PARTS = {"total": "parameters", "weights": "weights", "vocab_maps": "entries in its vocabulary maps"}


def _deviation_problem(item: Deviation, profile: str) -> Problem:
    name = clip(dotted(item.path)) or "The config"
    actual = "absent" if item.actual is ABSENT else show(item.actual)
    expected = None if item.expected is ABSENT else show(item.expected)
    source = f"the profile {profile}"
    requirement = f"{source} pins {expected}" if expected else f"under {source}, {item.reason}"
    hint = "Check that this is the draft, and the profile, that you meant."
    return Problem(f"{name} is {actual}, but {requirement}.", hint, item.path, expected=expected, actual=actual)


@Rule("profile-mismatch", FAMILY, "error", "config")
def profile_mismatch(run: Run) -> Iterator[Problem]:
    """The config has the values that the profile pins.

    Why: A draft can be sound in itself and still not be the one that you meant to publish.
    Fix: Check the draft and the profile.
    """
    if (profile := run.options.profile) is None:
        raise Skipped("option", "no profile was given")
    reported = {item.finding.pointer for item in run.errors}
    repeated = False
    for item in profile.deviations(run.draft.parsed.data):
        if pointer(item.path) in reported:
            repeated = True
        else:
            yield _deviation_problem(item, profile.name)
    if repeated:
        raise Blocked("skipped for the pinned fields that have other errors")


@Rule("parameter-count", FAMILY, "error", "config")
def parameter_count(run: Run) -> Iterator[Problem]:
    """The count derived from the config, and that in the files, equal the profile's and the expected one.

    Why: One number catches an embedding table that slipped in, a lost map, or the wrong draft.
    Fix: Compare the parts of the count. The total includes d2t and t2d, as the Hub's does.
    """
    options = run.options
    pinned = options.profile.counts if options.profile else {}
    wanted = [(part, number, "the profile") for part, number in pinned.items()]
    if options.expect_parameters is not None:
        wanted.insert(0, ("total", options.expect_parameters, "the caller"))
    if not wanted:
        raise Skipped("option", "no expected count was given")
    # Not declared with `after`, since without an expected count no error leaves a gap here.
    if causes := run.errors_from("profile-mismatch", "weights-imply", "flag-mismatch"):
        raise Blocked(f"{listing(causes)} failed")
    run.spec_from_config(*run.draft.from_config.size_fields())
    if (counted := run.draft.parameters) is None:
        raise Blocked("the config gives no count")
    for part, number, who in wanted:
        if (actual := getattr(counted, part)) != number:
            spec = run.draft.from_config
            if counted.assumed and who == "the profile" and number - actual == spec.vocab_size * spec.hidden_size:
                raise Skipped("depth", "only the weights show whether the embedding table that it counts is stored")
            message = f"The draft has {actual:,} {_PARTS[part]}, but {who} expects {number:,} ({actual - number:+,})."
            yield Problem(message, _explanation(run, actual - number), expected=number, actual=actual)
            return
    if counted.stored not in (None, counted.total):
        if causes := run.errors_from("tensors", "shapes", "map-missing"):
            raise Blocked(f"{causes[0]} failed")
        extra = [tensor.name for tensor in run.draft.layout.unknown]
        message = f"The config gives the expected {counted.total:,} parameters, but the files hold {counted.stored:,}."
        hint = "Remove the extra tensors if the draft does not compute with them."
        yield Problem(message, hint, tensors=extra, expected=counted.total, actual=counted.stored)


def _explanation(run: Run, difference: int) -> str:
    spec = run.draft.from_config
    known = {
        spec.vocab_size * spec.hidden_size: "an embedding table",
        spec.vocab_size + spec.draft_vocab_size: "the two vocabulary maps, which the total includes",
        spec.vocab_size: "t2d",
    }
    if part := known.get(abs(difference)):
        return f"The difference is exactly the size of {part}."
    return "Check that this is the draft that you meant, and the expected count."
