"""`diff`: what differs between two drafts, and what has probably gone wrong on the way from one to the other."""

from typing import get_args

from eagle3_spec.commands.arguments import check_choice
from eagle3_spec.io.locate import SourceLike
from eagle3_spec.io.sources.base import Progress, no_progress
from eagle3_spec.report.diff import Comparison
from eagle3_spec.report.validation import FailOn


def compare_checkpoints(
    a: SourceLike, b: SourceLike, *, fail_on: FailOn = "error", progress: Progress | None = None
) -> Comparison:
    """Compare two drafts by what they mean, whatever their dialects and containers. It needs no torch.

    Args:
        a: The earlier draft: a folder, a weights file in one, a GGUF, a lone config, or a Hub repository.
        b: The later draft, such as a fine-tune, a later epoch or a conversion of `a`.
        fail_on: The lowest severity that makes the result's `ok` false. With `warning`, a changed setting does.
        progress: Called during long work with the task's name, the work done and the total work.

    Raises:
        UsageError: A source does not exist.
        CannotCheckError: A draft is too broken to compare, could not be read, or is a variant that is not covered.
    """
    from eagle3_spec.commands.diff.compare import compare  # numpy is slow to import

    check_choice("fail_on", fail_on, get_args(FailOn))
    return compare(a, b, fail_on, progress or no_progress)
