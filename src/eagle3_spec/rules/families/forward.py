"""The forward pass."""

from collections.abc import Iterator

from eagle3_spec.rules.context import Run
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.tensors.table import MAPS

FAMILY = Family("forward")
LOADABLE = (
    *("config-field", "head-counts", "head-size", "draft-vocab-size", "rope-settings"),
    *("tensors", "shapes", "quantisation", "vocab", "values", "file-truncated", "file-corrupt"),
)


@Rule("forward-pass", FAMILY, "error", "forward", after=LOADABLE, effect="degrades")
def forward_pass(run: Run) -> Iterator[Problem]:
    """The weights load strictly into a torch model, and a prefill and three draft steps give usable logits.

    Why: Finite weights can still overflow or cancel. The module's own count also checks the tensor table.
    Fix: Export an earlier checkpoint, or a wider dtype if the activations overflow.
    """
    layout = run.complete_layout
    assert run.options.run_forward is not None
    summary, steps = run.options.run_forward(run.draft.source, layout)
    run.forward = summary
    hint = "Check the training run, and export a checkpoint from before it went wrong."
    index, fault = next(((index, fault) for index, fault in enumerate(steps) if fault), (0, None))
    where = f"draft step {index}" if index else "the prefill"
    if fault == "not finite":
        message = f"The logits or states of {where} are not finite in {summary.dtype}."
        yield Problem(message, hint, expected="finite logits", actual="NaN or infinity")
    elif fault:
        message = f"The logits of {where} are constant: the same for every {fault}."
        yield Problem(message, hint, expected="varied logits", actual="constant logits")
    rows = [layout.table[name] for name in layout.tensors if name not in MAPS]
    derived = sum(row.elements for row in rows if row.used)
    if summary.weights != derived:
        message = f"The torch module has {summary.weights:,} weights, but the tensor table gives {derived:,}."
        hint = "Report this as a fault of eagle3-spec."
        yield Problem(message, hint, expected=derived, actual=summary.weights, effect="none")
