"""Whether the head belongs to the vocabulary map and the target, and fc to the order of the aux states."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families.plausibility import MIN_TRAINING, unreported
from eagle3_spec.rules.families.values import FAMILY
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.spec.tensors.table import FC, HEAD

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.head import HeadMatch, Match, Misplaced

# docs/weights.md gives the measurements behind these thresholds.
_SURE_EVIDENCE, _NO_EVIDENCE = 6, 3.5
# A head from scratch with less structure than this may have learnt little more than which tokens are common.
_WELL_TRAINED_HEAD = 300


@Rule("head-mismatch", FAMILY, "error", "values", effect="degrades", also_in=("target", "vocab"))
def head_mismatch(run: Run) -> Iterator[Problem]:
    """The head's rows resemble the target's rows for the tokens that d2t names, and fc reads the late state last.

    It is an error if the head has the target's rows, but mapped to the wrong tokens. Any other mismatch is a warning.

    Why: A stale map, shuffled rows or another target of the same shape leave a valid draft that proposes wrong tokens.
    Fix: Export d2t, t2d and the head from the same training run, and check that this is the draft's target.
    """
    if (match := _head_match(run)) is None:
        return
    run.head_evidence = round(match.evidence, 1)
    structure = run.samples[run.draft.layout.tensors[HEAD].name].structure or 0
    # The evidence depends on fc, so ignore a low figure if another rule has reported fc.
    is_judged = structure >= _WELL_TRAINED_HEAD and run.draft.layout.tensors.get(FC) in (None, *unreported(run))
    if match.has_misplaced_rows:
        yield _misplaced_rows(run, match.misplaced)
    elif match.evidence < _NO_EVIDENCE and is_judged:
        evidence = f"{match.evidence:.1f} standard errors, where a matching head gives over {_SURE_EVIDENCE}"
        message = f"{HEAD} fits the target no better under this vocabulary map than under a shifted one: {evidence}."
        hint = "Export d2t, t2d and the head from the same training run, and check that this is the draft's target."
        hint += " A head that began at random and has had only a few steps looks the same."
        yield Problem(message, hint, tensors=run.draft.layout.stored_names([HEAD]), severity="warning")
    elif match.evidence < _SURE_EVIDENCE:
        raise Skipped("unavailable", "cannot tell, because the evidence is weak")
    elif match.through_fc and _is_trained(run, FC):
        yield from _order_of_fc(run, match.through_fc)


def _misplaced_rows(run: Run, misplaced: list["Misplaced"]) -> Problem:
    row, true_token = misplaced[0].row, misplaced[0].true_token
    mapped = run.draft.proposed_tokens[row] if run.draft.proposed_tokens else row
    message = (
        f"{HEAD} contains rows of the target's head, but they are mapped to the wrong tokens. For example, row {row} "
        f"is the target's row for token {true_token}, but the draft proposes token {mapped} for it."
    )
    hint = "Export d2t, t2d and the head from the same training run, without reordering the rows or rebuilding the map."
    return Problem(message, hint, tensors=run.draft.layout.stored_names([HEAD]))


def _order_of_fc(run: Run, blocks: list["Match"]) -> Iterator[Problem]:
    *earlier, last = blocks
    best, taps = max(earlier, key=lambda block: block.excess, default=last), list(run.draft.from_weights.taps or ())
    if max(block.evidence for block in blocks) < _SURE_EVIDENCE:
        raise Skipped("unavailable", "the head fits its map and target, but the order of fc's blocks cannot be told")
    if best.evidence > _SURE_EVIDENCE and best.excess > 2 * last.excess and taps == sorted(taps):
        number = blocks.index(best) + 1
        figures = (
            f"its block {number} matches the target's head by {best.excess:.2f}, and its last by {last.excess:.2f}"
        )
        hint = "The engines join the aux states lowest layer first. Run `probe`, which tests that and prints the mend."
        message = f"{FC} seems to read the aux states in another order: {figures}."
        yield Problem(message, hint, tensors=run.draft.layout.stored_names([FC]), severity="warning")


def _is_trained(run: Run, name: str) -> bool:
    sample = run.samples.get(run.draft.layout.tensors[name].name)
    return sample is not None and (sample.training_score or 0) >= MIN_TRAINING


def _head_match(run: Run) -> "HeadMatch | None":
    """None for a draft that has no head of its own."""
    from eagle3_spec.checkpoint.head import PAIRS, match_head  # numpy is slow to import

    target, draft, spec = run.target, run.draft, run.draft.layout.spec
    if (head := draft.layout.tensors.get(HEAD)) is None or draft.target_files is None:
        return None
    fits = (spec.vocab_size, getattr(spec, spec.state_width_key)) == (target.vocab_size, target.hidden_size)
    if run.errors or not fits or head not in unreported(run):
        raise Skipped("explained", "other findings come first")
    if (sample := run.samples.get(head.name)) is None or sample.structure is None or head.shape[0] < 2 * PAIRS:
        raise Skipped("unavailable", "the head is quantised, sparse or too small to judge")
    if not _is_trained(run, HEAD):
        raise Skipped("unavailable", "cannot tell, because the head is close to its initialisation")
    tokens, table = draft.proposed_tokens or list(range(head.shape[0])), draft.target_files.table(HEAD)
    if table is None or max(tokens) >= table.shape[0]:
        raise Skipped("unavailable", "the target's head is quantised, or not at hand")
    if (match := match_head(draft, tokens, draft.target_files.location.source, table, _SURE_EVIDENCE)) is None:
        raise Skipped("unavailable", "the target's head holds zero rows, NaN or infinity")
    return match
