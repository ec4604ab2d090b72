"""Which findings count. Every rule runs regardless, so that what depends on it knows its result."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from eagle3_spec.errors import UsageError
from eagle3_spec.report import FailOn
from eagle3_spec.rules.registry import RULES, Rule
from eagle3_spec.wording import suggestion


@dataclass(frozen=True)
class Selection:
    select: tuple[str, ...] = ()
    ignore: Mapping[str, str] = field(default_factory=dict)
    """Each name with its reason, which may be empty."""
    fail_on: FailOn = "error"

    def exclusion(self, rule: Rule) -> str | None:
        """Why the rule does not count. A slug outranks a family, and ignoring outranks selecting."""
        if rule.slug in self.ignore or (rule.family in self.ignore and rule.slug not in self.select):
            reason = self.ignore.get(rule.slug) or self.ignore.get(rule.family)
            return f"ignored ({reason})" if reason else "ignored"
        if self.select and rule.slug not in self.select and rule.family not in self.select:
            return "not selected"
        return None


# For launch and fix, which weigh the engines' judgements themselves.
VERDICTS_APART = Selection(ignore={"engine-verdict": ""})


def rule_names(given: str | Iterable[str], option: str) -> tuple[str, ...]:
    """Slugs and families, from strings that may each hold several with commas between."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{option} takes the names of rules or families, not {given!r}.")
    names = tuple(name.strip() for item in items for name in str(item).split(",") if name.strip())
    known = {*RULES, *(rule.family for rule in RULES.values())}
    for name in names:
        if name not in known:
            advice = "`eagle3-spec rules` lists them."
            raise UsageError(f"{option}: there is no rule or family {name!r}.{suggestion(name, known)} {advice}")
    return names
