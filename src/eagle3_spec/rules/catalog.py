"""All the rules, in the order in which they run."""

from functools import cache
from importlib import import_module
from itertools import chain

from eagle3_spec.algorithms import ALGORITHMS
from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.rules.registry import Rule, rules_in

# The modules of families/, in the order in which their rules run.
_MODULES = ["files", "training", "fields", "config", "rope", "tensors", "shapes", "vocab", "quantisation", "values"]
_MODULES += ["zeros", "plausibility", "head", "parameters", "target", "forward", "engines", "card"]
_SHARED = [rule for name in _MODULES for rule in rules_in(vars(import_module(f"{__package__}.families.{name}")))]


def rules_for(*algorithms: Algorithm) -> dict[str, Rule]:
    """Return the shared rules and the given algorithms' own rules, by slug."""
    rules = list(_SHARED)
    for rule in chain.from_iterable(algorithm.rules for algorithm in algorithms):
        slugs = [other.slug for other in rules]
        if rule.slug in slugs:  # the algorithm's extended copy replaces the shared rule
            rules[slugs.index(rule.slug)] = rule
        else:
            family_end = max(index for index, other in enumerate(rules) if other.family is rule.family) + 1
            rules.insert(slugs.index(rule.before) if rule.before else family_end, rule)
    return {rule.slug: rule for rule in rules}


@cache
def all_rules() -> dict[str, Rule]:
    """Return the rules of every algorithm, by slug. This imports them all, which a plain check does not need."""
    return rules_for(*ALGORITHMS)
