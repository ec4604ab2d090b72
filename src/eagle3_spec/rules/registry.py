"""The classes that rules are written with.

A rule is a small generator of `Problem`s under a `Rule` decorator. Its docstring is its reference documentation: a
short first sentence that starts with "Checks that", then any detail, then "Why:" and "Fix:".
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import wraps
from typing import Literal

from eagle3_spec.engines.issues import Effect, Topic
from eagle3_spec.io.faults import FileFault
from eagle3_spec.report.validation import Depth, Severity
from eagle3_spec.rules.context import Fixable, Run
from eagle3_spec.spec.paths import ConfigPath

EXPORT_AGAIN = "Export the draft again, from the training checkpoint that belongs to this config."


@dataclass(frozen=True)
class Problem:
    """Something that a rule has found. The runner adds the rule's name, the file and the line to make a `Finding`."""

    message: str
    """What is wrong."""
    hint: str
    """What the user should do, starting with the action. It is printed under the message."""
    path: ConfigPath | None = None
    """The config key that is wrong. Without a path, the finding points at the file that holds `tensors[0]`."""
    _: KW_ONLY
    tensors: Sequence[str] = ()
    expected: object = None
    actual: object = None
    engine: str | None = None
    file: str | None = None
    """The file that is wrong, with `line`, if that is neither the config nor a weights file."""
    line: int | None = None
    hint_after_fix: str | None = None
    """The text that follows a recommendation to run `fix`. By default, `hint` is offered as the alternative."""
    # Set any of these three to override the value that the rule declares. effect="none" removes the rule's effect.
    severity: Severity | None = None
    effect: Effect | Literal["none"] | None = None
    fixable: Fixable | None = None


Check = Callable[[Run], Iterable[Problem | FileFault]]


@dataclass(frozen=True)
class Family:
    """A group of related rules. --select and --ignore accept its name."""

    name: str
    part_of: tuple[str, ...] = ()
    """Wider families. Selecting one of them also selects all of this family's rules."""
    keys: tuple[str, ...] = ()
    """Config keys. Selecting this family also selects the findings that any other rule reports at these keys."""
    needs_verdicts: bool = False
    """Whether the rules use the engines' verdicts, and so must run last."""


@dataclass(eq=False)
class Rule:
    """A rule's declaration. Use it as a decorator on the function that does the check."""

    slug: str
    """The rule's name, such as "tensor-missing"."""
    family: Family
    severity: Severity
    depth: Depth
    _: KW_ONLY
    after: tuple[str, ...] = ()
    """Other rules or families. If one of them finds an error, this rule is skipped."""
    effect: Effect | None = None
    """What a problem with the rule's declared severity does in every engine. With None, each engine's code decides."""
    engine_topic: Topic | None = None
    """If this rule finds something, the engines' issues on this topic have the same cause and are not reported."""
    fixable: Fixable = False
    also_in: tuple[str, ...] = ()
    """Other families. Selecting one of them also selects this rule."""
    before: str | None = None
    """For an algorithm's own rule, the shared rule that it runs before. By default it runs last in its family."""

    def __call__(self, check: Check) -> "Rule":
        self.check = check
        return self

    def extend(self, extra: Check) -> "Rule":
        """Return a copy of this shared rule that also runs one algorithm's own checks. Use it as a decorator."""

        @wraps(self.check)
        def check(run: Run) -> Iterator[Problem | FileFault]:
            yield from self.check(run)
            yield from extra(run)

        return replace(self)(check)

    @property
    def other_families(self) -> tuple[str, ...]:
        """The families, apart from the rule's own, whose selection also selects this rule."""
        return *self.family.part_of, *self.also_in

    @property
    def sections(self) -> tuple[str, str, str]:
        """The three parts of the docstring: what the rule checks, why that matters, and how to fix a finding."""
        text = " ".join((self.check.__doc__ or "").split())
        what, _, rest = text.partition(" Why: ")
        why, _, fix = rest.partition(" Fix: ")
        return what, why, fix


def rules_in(namespace: Mapping[str, object]) -> list[Rule]:
    """Return the rules that a module defines, in the order of their definitions."""
    return [value for value in namespace.values() if isinstance(value, Rule)]
