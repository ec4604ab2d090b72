"""Does the draft run?"""

from collections.abc import Iterator

from eagle3_spec.rules.registry import Problem, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.spec.table import MAPS

_LOADABLE = (
    *("config-field", "head-counts", "head-size", "draft-vocab-size", "rope-settings"),
    *("tensors", "shapes", "quantisation", "vocab", "values", "file-truncated", "file-corrupt"),
)


@rule("forward-pass", "error", "forward", after=_LOADABLE)
def forward_pass(run: Run) -> Iterator[Problem]:
    """The weights load strictly into a torch model, and a prefill and three draft steps give usable logits.

    Why: Finite weights can still overflow or cancel. The module's own count also checks the tensor table.
    Mend: Export an earlier checkpoint, or a wider dtype if the activations overflow.
    """
    layout = run.whole_layout
    assert run.options.run_forward is not None
    result = run.options.run_forward(run.checkpoint.source, layout)
    run.forward = result.summary
    hint = "Check the training run, and export a checkpoint from before it went wrong."
    for index, step in enumerate(result.steps):
        where = f"draft step {index}" if index else "the prefill"
        if not step.finite:
            message = f"The logits or states of {where} are not finite in {result.summary.dtype}."
            yield Problem(message, hint, expected="finite logits", actual="NaN or infinity")
            break
        if step.flat or step.deaf:
            message = f"The logits of {where} are constant: the same for every {'token' if step.flat else 'input'}."
            yield Problem(message, hint, expected="varied logits", actual="constant logits")
            break
    derived = sum(
        layout.table[name].elements for name in layout.tensors if name not in MAPS and layout.table[name].used
    )
    if result.summary.weights != derived:
        message = f"The torch module has {result.summary.weights:,} weights, but the tensor table gives {derived:,}."
        yield Problem(
            message, "Report this as a fault of eagle3-spec.", expected=derived, actual=result.summary.weights
        )
