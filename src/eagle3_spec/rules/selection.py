"""Which findings count. Every rule runs regardless, so that what depends on it knows its result."""

from collections.abc import Iterable, Mapping

from eagle3_spec.errors import UsageError
from eagle3_spec.report.validation import Finding
from eagle3_spec.rules.catalog import RULES
from eagle3_spec.rules.context import Options, Skipped
from eagle3_spec.rules.registry import Rule
from eagle3_spec.wording import suggestion


def is_ignored(rule: Rule, options: Options) -> bool:
    # `also_in` only widens a selection. To ignore a family must never hide more than the rules listed under it.
    return rule.slug in options.ignore or (rule.family.name in options.ignore and rule.slug not in options.select)


def exclusion(rule: Rule, options: Options) -> Skipped | None:
    """Why the rule does not count. A slug outranks a family, and ignoring outranks selecting."""
    select, ignore = options.select, options.ignore
    if is_ignored(rule, options):
        reason = ignore.get(rule.slug) or ignore.get(rule.family.name)
        return Skipped("ignored", f"ignored ({reason})" if reason else "ignored")
    covering = {rule.slug, rule.family.name, *(name for name in rule.selected_with if name not in ignore)}
    return Skipped("unselected", "not selected") if select and covering.isdisjoint(select) else None


def is_unselected(rule: Rule, finding: Finding, options: Options) -> bool:
    """Whether neither the finding's rule nor its config key belongs to a selected family."""
    excluded, families = exclusion(rule, options), {*options.select} - {*options.ignore}
    keys = {key for other in RULES.values() if other.family.name in families for key in other.family.keys}
    return excluded is not None and excluded.kind == "unselected" and keys.isdisjoint(str(finding.pointer).split("/"))


def rule_names(given: str | Iterable[str], option: str) -> tuple[str, ...]:
    """Slugs and families, from strings that may each hold several with commas between."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{option} takes the names of rules or families, not {given!r}.")
    names = tuple(name.strip() for item in items for name in str(item).split(",") if name.strip())
    known = {*RULES, *(rule.family.name for rule in RULES.values())}
    for name in names:
        if name not in known:
            advice = "`eagle3-spec rules` lists them."
            raise UsageError(f"{option}: there is no rule or family {name!r}.{suggestion(name, known)} {advice}")
    return names


def ignored_rules(given: Iterable[str]) -> dict[str, str]:
    """Check an `ignore` argument, and return each rule or family with its reason. Only a mapping gives reasons."""
    reasons = given if isinstance(given, Mapping) else {}
    return {name: str(reasons.get(name, "")) for name in rule_names(given, "ignore")}
