"""The rule that compares the draft's lm_head with the target's, to test the vocabulary map and the order of fc."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families.plausibility import MIN_TRAINING_SCORE, weights_without_findings
from eagle3_spec.rules.families.values import FAMILY
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.spec.tensors.table import FC, HEAD

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.head import HeadMatch, Match, Misplaced

# Evidence is measured in standard errors. docs/evidence.md gives the measurements behind these thresholds.
_STRONG_EVIDENCE = 6
_NO_EVIDENCE = 3.5
# `non_randomness` says how far a matrix is from random values, in standard errors. Below this figure, an lm_head
# that was trained from scratch may have learnt only which tokens are common.
_WELL_TRAINED_NON_RANDOMNESS = 300


@Rule("head-mismatch", FAMILY, "error", "values", effect="degrades", also_in=("target", "vocab"))
def head_mismatch(run: Run) -> Iterator[Problem]:
    """Checks that lm_head matches the target's lm_head and the vocabulary map (d2t).

    Each row should resemble the target's row for the token that d2t maps it to. If lm_head has the target's rows but
    maps them to the wrong tokens, that is an error. Any other mismatch is a warning. The rule also checks that the last
    block of fc's columns belongs to the deepest tap.

    Why: With an outdated map, shuffled rows, or another target of the same size, the draft loads normally but proposes
    the wrong tokens.
    Fix: Export d2t, t2d and lm_head from the same training run, and check that the draft was trained for this target.
    """
    if (match := _compare_with_target(run)) is None:
        return
    run.head_evidence = round(match.evidence, 1)
    layout = run.draft.layout
    is_well_trained = (run.samples[layout.tensors[HEAD].name].non_randomness or 0) >= _WELL_TRAINED_NON_RANDOMNESS
    # The evidence depends on fc, so a low figure means nothing if another rule has found a problem in fc.
    is_fc_usable = FC not in layout.tensors or layout.tensors[FC] in weights_without_findings(run)
    if match.has_misplaced_rows:
        yield _misplaced_rows(run, match.misplaced[0])
    elif match.evidence < _NO_EVIDENCE and is_well_trained and is_fc_usable:
        message = (
            f"{HEAD} does not match the target's lm_head under this vocabulary map (d2t). Its rows resemble the "
            f"target's rows for the mapped tokens no more than those for other tokens. The score is "
            f"{match.evidence:.1f}, and a matching lm_head scores over {_STRONG_EVIDENCE}."
        )
        hint = (
            "Export d2t, t2d and lm_head from the same training run, and check that the draft was trained for this "
            "target. A randomly initialised lm_head that was trained for only a few steps also causes this warning."
        )
        yield Problem(message, hint, tensors=layout.stored_names([HEAD]), severity="warning")
    elif match.evidence < _STRONG_EVIDENCE:
        raise Skipped("unavailable", "the comparison with the target's lm_head was inconclusive")
    elif match.through_fc and _is_trained(run, FC):
        yield from _check_fc_order(run, match.through_fc)


def _compare_with_target(run: Run) -> "HeadMatch | None":
    """Compare lm_head with the target's, or skip the rule. Return None if the draft has no lm_head of its own."""
    from eagle3_spec.checkpoint.head import PAIRS, match_head  # numpy is slow to import

    target = run.target
    draft = run.draft
    spec = draft.layout.spec
    if (head := draft.layout.tensors.get(HEAD)) is None or draft.target_files is None:
        return None
    input_size = getattr(spec, spec.target_hidden_size_key)
    sizes_match = spec.vocab_size == target.vocab_size and input_size == target.hidden_size
    if run.errors or not sizes_match or head not in weights_without_findings(run):
        raise Skipped("explained", "other findings must be fixed first")
    if (sample := run.samples.get(head.name)) is None or sample.non_randomness is None or head.shape[0] < 2 * PAIRS:
        raise Skipped("unavailable", "lm_head is quantised, sparse or too small to check")
    if not _is_trained(run, HEAD):
        raise Skipped("unavailable", "lm_head is too close to its random initialisation to check")
    tokens = draft.proposed_tokens or list(range(head.shape[0]))
    target_head = draft.target_files.shared_tensor(HEAD)
    if target_head is None or max(tokens) >= target_head.shape[0]:
        raise Skipped("unavailable", "the target's lm_head is quantised or not available")
    match = match_head(draft, tokens, draft.target_files.location.source, target_head, _STRONG_EVIDENCE)
    if match is None:
        raise Skipped("unavailable", "the target's lm_head contains zero rows, NaN or infinity")
    return match


def _is_trained(run: Run, name: str) -> bool:
    sample = run.samples.get(run.draft.layout.tensors[name].name)
    return sample is not None and (sample.training_score or 0) >= MIN_TRAINING_SCORE


def _misplaced_rows(run: Run, example: "Misplaced") -> Problem:
    proposed = run.draft.proposed_tokens[example.row] if run.draft.proposed_tokens else example.row
    message = (
        f"{HEAD} contains rows of the target's lm_head, but they are mapped to the wrong tokens. For example, row "
        f"{example.row} is the target's row for token {example.true_token}, but the draft proposes token {proposed}."
    )
    hint = "Export d2t, t2d and lm_head from the same training run, without reordering the rows or rebuilding the map."
    return Problem(message, hint, tensors=run.draft.layout.stored_names([HEAD]))


def _check_fc_order(run: Run, blocks: list["Match"]) -> Iterator[Problem]:
    """Warn if an earlier block of fc's columns matches the target's lm_head much better than the last block does.

    Each block reads one tap. If the taps are in ascending order, the last is closest to lm_head and should match best.
    """
    if max(block.evidence for block in blocks) < _STRONG_EVIDENCE:
        raise Skipped("unavailable", "lm_head matches the target, but the order of fc's inputs could not be determined")
    *earlier, last = blocks
    best = max(earlier, key=lambda block: block.above_chance, default=last)
    taps = list(run.draft.from_weights.taps or ())
    if best.evidence > _STRONG_EVIDENCE and best.above_chance > 2 * last.above_chance and taps == sorted(taps):
        message = (
            f"{FC} seems to expect the aux hidden states in another order than the engines use, which is lowest layer "
            f"first. It has one block of columns for each tap, and the last block should be the most similar to the "
            f"target's lm_head. But the similarity of block {blocks.index(best) + 1} is {best.above_chance:.2f} above "
            f"chance, and that of the last block is only {last.above_chance:.2f} above chance."
        )
        hint = "Run `eagle3-spec probe`, which tests the order and prints how to fix it."
        yield Problem(message, hint, tensors=run.draft.layout.stored_names([FC]), severity="warning")
