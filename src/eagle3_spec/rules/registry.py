"""A rule is a small generator with a slug, a severity, and a docstring that is its documentation."""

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
    """A finding, before the runner adds the rule and the line."""

    message: str
    hint: str
    path: ConfigPath | None = None
    """In the config. Without one, the finding is placed at the file of its first tensor."""
    _: KW_ONLY
    tensors: Sequence[str] = ()
    expected: object = None
    actual: object = None
    engine: str | None = None
    # If one of these is set, it replaces the value that the rule declares.
    severity: Severity | None = None
    effect: Effect | Literal["none"] | None = None
    fixable: Fixable | None = None


Check = Callable[[Run], Iterable[Problem | FileFault]]


@dataclass(frozen=True)
class Family:
    name: str
    part_of: tuple[str, ...] = ()
    """Wider families, which cover all these rules when they are selected."""
    keys: tuple[str, ...] = ()
    """Config keys. If the family is selected, any rule's finding at one of them counts."""
    needs_verdicts: bool = False
    """Its rules run after the engines have read the draft."""


@dataclass(eq=False)
class Rule:
    """A rule's declaration. It is used as a decorator on the function that does the check."""

    slug: str
    family: Family
    severity: Severity
    depth: Depth
    _: KW_ONLY
    after: tuple[str, ...] = ()
    """Rules or families whose errors make this rule's result meaningless."""
    effect: Effect | None = None
    """What a problem of the rule's own severity does to every engine. None leaves it to each engine's reader."""
    explains: Topic | None = None
    """The engines' issues on this topic have the same cause, so they are not reported again."""
    fixable: Fixable = False
    also_in: tuple[str, ...] = ()
    """Other families that cover this rule when they are selected."""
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
    def selected_with(self) -> tuple[str, ...]:
        """The other families that include this rule when they are selected."""
        return *self.family.part_of, *self.also_in

    @property
    def sections(self) -> tuple[str, str, str]:
        """What it checks, why that matters, and the mend."""
        text = " ".join((self.check.__doc__ or "").split())
        what, _, rest = text.partition(" Why: ")
        why, _, fix = rest.partition(" Fix: ")
        return what, why, fix


def rules_in(namespace: Mapping[str, object]) -> list[Rule]:
    """Return the rules that a module defines, in the order of their definitions."""
    return [value for value in namespace.values() if isinstance(value, Rule)]
