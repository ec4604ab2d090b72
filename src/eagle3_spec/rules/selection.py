"""Apply --select and --ignore.

These options only decide which findings are reported. Every rule still runs, because later rules depend on its result.
"""

from collections.abc import Iterable, Mapping

from eagle3_spec.errors import UsageError
from eagle3_spec.report.validation import Finding
from eagle3_spec.rules.catalog import all_rules
from eagle3_spec.rules.context import Options, Skipped
from eagle3_spec.rules.registry import Rule
from eagle3_spec.wording import suggestion


def _selected(options: Options) -> set[str]:
    return {*options.select, *options.selected_by_flags}


def is_ignored(rule: Rule, options: Options) -> bool:
    # Only the rule's own family counts here, not `other_families`. Selecting a rule by name overrides its family.
    return rule.slug in options.ignore or (rule.family.name in options.ignore and rule.slug not in _selected(options))


def exclusion(rule: Rule, options: Options) -> Skipped | None:
    """Return why the rule's findings are left out of the report, or None if they are reported.

    Naming a rule takes priority over naming its family. Apart from that, --ignore takes priority over --select.
    """
    if is_ignored(rule, options):
        reason = options.ignore.get(rule.slug) or options.ignore.get(rule.family.name)
        return Skipped("ignored", f"ignored ({reason})" if reason else "ignored")
    selectable = (name for name in rule.other_families if name not in options.ignore)
    if options.select and {rule.slug, rule.family.name, *selectable}.isdisjoint(_selected(options)):
        return Skipped("unselected", "not selected")
    return None


def is_unselected(rule: Rule, finding: Finding, options: Options) -> bool:
    """Return whether --select covers neither the finding's rule nor its config key."""
    excluded = exclusion(rule, options)
    if excluded is None or excluded.kind != "unselected":
        return False
    selected = _selected(options) - set(options.ignore)
    selected_keys = {
        key for other in all_rules().values() if other.family.name in selected for key in other.family.keys
    }
    return selected_keys.isdisjoint(str(finding.pointer).split("/"))


def rule_names(given: str | Iterable[str], option: str) -> tuple[str, ...]:
    """Parse comma-separated names of rules and families. Raise UsageError for an unknown name."""
    values = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(value, str) for value in values):
        raise UsageError(f"{option} accepts the names of rules or families, not {given!r}.")
    names = tuple(name.strip() for value in values for name in str(value).split(",") if name.strip())
    if not names:
        return names
    known = {*all_rules(), *(rule.family.name for rule in all_rules().values())}
    for name in names:
        if name not in known:
            advice = "Run `eagle3-spec rules` to list them."
            raise UsageError(f"{option}: there is no rule or family {name!r}.{suggestion(name, known)} {advice}")
    return names


def ignored_rules(given: Iterable[str]) -> dict[str, str]:
    """Check an `ignore` argument, and return each rule or family with the user's reason for ignoring it.

    The reasons are empty unless the argument is a mapping.
    """
    reasons = given if isinstance(given, Mapping) else {}
    return {name: str(reasons.get(name, "")) for name in rule_names(given, "ignore")}
