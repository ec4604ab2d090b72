"""The rules, one module per family. They run in the order of these imports."""

from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import Location
from eagle3_spec.rules.registry import RULES
from eagle3_spec.rules.run import Options
from eagle3_spec.rules.runner import run_rules
from eagle3_spec.rules.selection import Selection
from eagle3_spec.spec.layout import Layout

# isort: off
from eagle3_spec.rules import files, fields, config, rope, tensors, shapes, vocab, quantisation  # noqa: F401
from eagle3_spec.rules import values, parameters, target, forward, engines  # noqa: F401
# isort: on

__all__ = ["RULES", "Options", "Selection", "loadable_layout", "run_rules"]


def loadable_layout(location: Location) -> Layout:
    """The layout of a draft that passes at depth structure. Any other raises."""
    checkpoint = Checkpoint(location, with_weights=True)
    if location.lone_config:
        raise UsageError(f"{location.label} is a lone config. Give the folder that holds the weights.")
    run_rules(checkpoint, Options("structure"), Selection()).raise_for_errors()
    assert checkpoint.layout is not None
    return checkpoint.layout
