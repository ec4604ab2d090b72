"""The rule that runs the draft in torch."""

from collections.abc import Iterator

from eagle3_spec.rules.context import Run
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.tensors.table import MAPS

FAMILY = Family("forward")
# A draft can be loaded and run only if these rules and families have found no error.
RULES_NEEDED_TO_LOAD = (
    *("config-field", "head-counts", "head-size", "draft-vocab-size", "rope-settings"),
    *("tensors", "shapes", "quantisation", "vocab", "values", "file-truncated", "file-corrupt"),
)


@Rule("forward-pass", FAMILY, "error", "forward", after=RULES_NEEDED_TO_LOAD, effect="degrades")
def forward_pass(run: Run) -> Iterator[Problem]:
    """Checks that the draft runs in torch and produces usable logits.

    The rule loads the weights strictly, and runs a prefill and three draft steps, or one block. It also compares
    the torch model's parameter count with the count derived from the config.

    Why: Even if every weight is finite, the activations can overflow or cancel out.
    Fix: Export an earlier checkpoint. If the activations overflow, export in a dtype with a larger range.
    """
    layout = run.complete_layout
    assert run.options.run_forward is not None
    forward, step_faults = run.options.run_forward(run.draft.source, layout)
    run.forward = forward
    hint = "Check the training run, and export a checkpoint from before it went wrong."
    index, fault = next(((index, fault) for index, fault in enumerate(step_faults) if fault), (0, None))
    step = f"draft step {index}" if index else "the prefill" if forward.steps else "the block"
    if fault == "not finite":
        message = f"The logits or hidden states of {step} are not finite in {forward.dtype}."
        yield Problem(message, hint, expected="finite logits", actual="NaN or infinity")
    elif fault:
        message = f"The logits of {step} are the same for every {fault}."
        yield Problem(message, hint, expected="varied logits", actual="constant logits")
    rows = [layout.table[name] for name in layout.tensors if name not in MAPS]
    expected = sum(row.elements for row in rows if row.used)
    if forward.weights != expected:
        message = f"The torch model has {forward.weights:,} weights, but the config gives {expected:,}."
        hint = "Report this as a bug in eagle3-spec."
        yield Problem(message, hint, expected=expected, actual=forward.weights, effect="none")
