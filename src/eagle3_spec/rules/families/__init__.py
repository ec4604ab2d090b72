"""The rules, with one module for each family. zeros.py, plausibility.py and head.py add to the family values."""

from importlib import import_module

from eagle3_spec.rules.registry import Rule

# The families run in this order, and the rules of one family in the order of their module.
_MODULES = ["files", "fields", "config", "rope", "tensors", "shapes", "vocab", "quantisation", "values"]
_MODULES += ["zeros", "plausibility", "head", "parameters", "target", "forward", "engines"]
RULES: dict[str, Rule] = {
    rule.slug: rule for name in _MODULES for rule in import_module(f"{__name__}.{name}").FAMILY.rules
}
