"""A rule is a small generator with a slug, a severity, and a docstring that is its documentation."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from eagle3_spec.io.faults import FileFault
from eagle3_spec.report import Depth, Severity
from eagle3_spec.spec.pointers import Place

if TYPE_CHECKING:
    from eagle3_spec.rules.run import Run

EXPLAINED = "other findings give the cause"
EXPORT_AGAIN = "Export the draft again, from the training checkpoint that belongs to this config."


class Skipped(Exception):
    """The rule needs an input that the caller did not give."""


class Blocked(Exception):
    """The rule cannot run on these files. A run with a blocked rule never passes."""


@dataclass(frozen=True)
class Problem:
    """A finding, before the runner adds the rule and the line."""

    message: str
    hint: str
    place: Place | None = None
    """In the config. Without one, the finding is placed at the file of its first tensor."""
    tensors: Sequence[str] = ()
    expected: object = None
    actual: object = None
    severity: Severity | None = None
    """Where it differs from the rule's."""
    engine: str | None = None


Check = Callable[["Run"], Iterable[Problem | FileFault]]


@dataclass(frozen=True)
class Rule:
    slug: str
    family: str
    severity: Severity
    depth: Depth
    after: tuple[str, ...]
    """Rules or families whose errors make this rule's result meaningless."""
    check: Check

    @property
    def sections(self) -> tuple[str, str, str]:
        """What it checks, why that matters, and the mend."""
        text = " ".join((inspect.getdoc(self.check) or "").split())
        what, _, rest = text.partition(" Why: ")
        why, _, mend = rest.partition(" Mend: ")
        return what, why, mend


RULES: dict[str, Rule] = {}


def rule(slug: str, severity: Severity, depth: Depth, after: tuple[str, ...] = ()) -> Callable[[Check], Check]:
    """Register a rule. Its family is its module's name."""

    def register(check: Check) -> Check:
        RULES[slug] = Rule(slug, check.__module__.rpartition(".")[2], severity, depth, after, check)
        return check

    return register
