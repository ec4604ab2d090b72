"""A rule is a small generator with a slug, a severity, and a docstring that is its documentation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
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


@dataclass(frozen=True)
class Family:
    name: str
    part_of: tuple[str, ...] = ()
    """Wider families, which cover all these rules when they are selected."""
    keys: tuple[str, ...] = ()
    """Config keys. If the family is selected, any rule's finding at one of them counts."""
    needs_verdicts: bool = False
    """Its rules run after the engines have read the draft."""
    rules: list["Rule"] = field(default_factory=list, repr=False)


@dataclass(eq=False)
class Rule:
    """A rule's declaration. As a decorator, it adds the rule to its family."""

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

    def __call__(self, check: Callable[[Run], Iterable[Problem | FileFault]]) -> "Rule":
        self.check, self.also_in = check, (*self.family.part_of, *self.also_in)
        self.family.rules.append(self)
        return self

    @property
    def sections(self) -> tuple[str, str, str]:
        """What it checks, why that matters, and the mend."""
        text = " ".join((self.check.__doc__ or "").split())
        what, _, rest = text.partition(" Why: ")
        why, _, fix = rest.partition(" Fix: ")
        return what, why, fix
