"""The `diff` command: show how two drafts differ, and what probably went wrong in making one from the other.

Throughout this package, A is the earlier draft and B is the later one. The rules are declared in `rules/diff.py`.
"""

from typing import get_args

from eagle3_spec.commands.arguments import check_choice
from eagle3_spec.io.locate import SourceLike
from eagle3_spec.io.sources.base import Progress, no_progress
from eagle3_spec.report.diff import Comparison
from eagle3_spec.report.validation import FailOn


def compare_checkpoints(
    a: SourceLike,
    b: SourceLike,
    *,
    draft_config: SourceLike | None = None,
    fail_on: FailOn = "error",
    progress: Progress | None = None,
) -> Comparison:
    """Compare the settings, weights and vocabulary of two drafts.

    Use it after a conversion, a quantisation or more training, to find a lost setting or a damaged tensor. The two
    drafts may come from different trainers and use different file formats: only the values are compared, and not the
    keys, tensor names or dtypes that store them. It does not need torch.

    Args:
        a: The earlier draft: a checkpoint folder, a weights file in one, a GGUF file, a config file or a Hub
            repository. If either draft is a config file, only the settings are compared.
        b: The later draft, such as a fine-tune, a later epoch or a conversion of `a`.
        draft_config: For a SpecForge training state, the config file that the run was started with. The default is
            the config.json in the checkpoint's folder, or else in the run's folder.
        fail_on: The lowest severity that makes `ok` false: `error` or `warning`. With `warning`, a changed setting
            also fails the comparison.
        progress: A function that is called during long tasks, as `progress(task_name, done, total)`.

    Returns:
        The comparison. `same` says whether the drafts are equivalent, `findings` lists the likely mistakes, and `ok`
            is false if a finding reaches `fail_on`.

    Raises:
        UsageError: An argument is invalid, or a draft does not exist.
        CannotCheckError: A draft could not be read, is too broken to compare, or is an unsupported variant.
    """
    from eagle3_spec.commands.diff.compare import compare  # it imports numpy, which is slow

    check_choice("fail_on", fail_on, get_args(FailOn))
    return compare(a, b, draft_config, fail_on, progress or no_progress)
