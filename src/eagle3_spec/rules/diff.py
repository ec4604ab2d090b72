"""The rules of the `diff` command, which compares an earlier draft A with a later draft B.

The checks are in `commands/diff/`, because they share one pass over both drafts' weights and report each tensor under
one rule only. They create every finding through a rule in this module. `validate` never runs these rules.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from eagle3_spec.report.validation import Depth, Finding, Severity
from eagle3_spec.rules.registry import Family, Rule, rules_in

FAMILY = Family("diff")
CHECK_CONVERTER = "If B is a conversion of A, check how the converter names, splits and reshapes tensors."
_SEVERITY_DEPENDS = "A difference is an error if the weights are unchanged, and a warning if B was trained further."


@dataclass(eq=False, kw_only=True)
class DiffRule(Rule):
    """A rule that compares two drafts. It has no check function, so its documentation is in three fields."""

    what: str
    why: str
    fix: str

    @property
    def sections(self) -> tuple[str, str, str]:
        return self.what, self.why, self.fix

    def finding(
        self,
        message: str,
        hint: str,
        *,
        severity: Severity | None = None,
        tensors: Iterable[str] = (),
        pointer: str | None = None,
        expected: str | None = None,
        actual: str | None = None,
    ) -> Finding:
        """Return a finding of this rule. It has the rule's default severity, unless `severity` is given."""
        return Finding(
            rule=self.slug,
            severity=severity or self.severity,
            message=message,
            hint=hint,
            tensors=list(tensors),
            pointer=pointer,
            expected=expected,
            actual=actual,
        )


def _rule(name: str, severity: Severity, depth: Depth, *, what: str, why: str, fix: str) -> DiffRule:
    return DiffRule(name, FAMILY, severity, depth, what=what, why=why, fix=fix)


ROPE_LOST = _rule(
    "diff-rope-lost",
    "error",
    "config",
    what=f"Checks that the later draft (B) keeps the RoPE base and scaling of the earlier one (A). {_SEVERITY_DEPENDS}",
    why="The weights do not record their RoPE settings. An engine loads B without an error, and acceptance drops.",
    fix="Copy the RoPE settings from A's config to B's, unless B was trained without them.",
)
SETTING_LOST = _rule(
    "diff-setting-lost",
    "error",
    "config",
    what="Checks that the later draft (B) keeps the other settings of the earlier one (A) that no tensor shape "
    f"reveals, such as rms_norm_eps. {_SEVERITY_DEPENDS}",
    why="An engine uses the default for a missing setting without an error, so B no longer computes what A did.",
    fix="Copy the setting from A's config to B's, unless B was trained without it.",
)
SETTING_CHANGED = _rule(
    "diff-setting-changed",
    "warning",
    "config",
    what="Checks that every other setting has the same value in the earlier draft (A) and the later one (B). A change "
    "of dtype is only a note.",
    why="Converters and training scripts can change a setting by accident.",
    fix="Copy the value from A's config, unless you changed it on purpose.",
)
TAPS_LOST = _rule(
    "diff-taps-lost",
    "error",
    "config",
    what="Checks that the later draft (B) still lists the aux layer ids of the earlier one (A), unless they are the "
    f"default. {_SEVERITY_DEPENDS} It is also a warning if B has lost only the list that one engine reads.",
    why="Without the ids, an engine reads the target after its default layers, which B may not have been trained on.",
    fix="Restore the ids with `eagle3-spec fix --taps`, unless B was trained on the default taps.",
)
TAPS_CHANGED = _rule(
    "diff-taps-changed",
    "error",
    "config",
    what="Checks that the earlier draft (A) and the later one (B) have the same taps, which means that they read the "
    f"target after the same layers. {_SEVERITY_DEPENDS}",
    why="A draft works well only with the hidden states of the layers that it was trained on.",
    fix="Set the taps that B was trained on. `eagle3-spec probe --diagnose` finds them.",
)
TAPS_UNDECIDED = _rule(
    "diff-taps-undecided",
    "note",
    "config",
    what="Checks that the taps of the earlier draft (A) and the later one (B) can be compared without the target.",
    why="The default taps depend on the target's number of layers, and how SGLang numbers the layers depends on "
    "the target's model class. Two configs that write their taps differently may therefore still agree.",
    fix="Run `eagle3-spec inspect A B --target TARGET` to see the taps of both drafts.",
)
STALE_HEAD = _rule(
    "diff-stale-head",
    "error",
    "values",
    what="Checks that the rows of lm_head moved with their tokens, if the later draft (B) has a different vocabulary "
    "map (d2t) from the earlier one (A). If training has changed the rows a lot, the finding is a warning.",
    why="Each row of lm_head is trained for one token. With a new map and the old rows, B proposes the wrong tokens.",
    fix="Restore A's d2t and t2d. Or reorder the rows for the new map, and train the rows of the new tokens.",
)
NOT_FINITE = _rule(
    "diff-not-finite",
    "error",
    "values",
    what="Checks that neither draft has NaN or infinite values in a place where the other draft does not.",
    why="These values mean that training diverged or a conversion overflowed, and they spread to the draft's output.",
    fix="Run `eagle3-spec validate` on both drafts, and go back to a checkpoint from before the values diverged.",
)
TENSOR_LOST = _rule(
    "diff-tensor-lost",
    "error",
    "values",
    what="Checks that the later draft (B) has every tensor of the earlier one (A), if B was made from A. A missing "
    "embedding table is only a warning, because it is often a copy of the target's.",
    why="A converter can skip a tensor whose name it does not know. B may still load, but computes something else.",
    fix=CHECK_CONVERTER,
)
TENSOR_ZEROED = _rule(
    "diff-tensor-zeroed",
    "error",
    "values",
    what="Checks that no tensor is all zeros in the later draft (B), unless it is all zeros in the earlier one (A).",
    why="The tensor was probably allocated but never filled. Engines load it without an error.",
    fix=CHECK_CONVERTER,
)
TENSORS_SWAPPED = _rule(
    "diff-tensors-swapped",
    "error",
    "values",
    what="Checks that the later draft (B) does not store a tensor of the earlier one (A) under another tensor's name.",
    why="Tensors of the same shape, such as gate_proj and up_proj, load without an error when they are swapped.",
    fix=CHECK_CONVERTER,
)
TENSOR_REORDERED = _rule(
    "diff-tensor-reordered",
    "error",
    "values",
    what="Checks that no tensor in the later draft (B) is a transposed or permuted copy of the tensor in the earlier "
    "one (A). The rows of lm_head may move with the vocabulary map, and the blocks of fc with the order of the taps.",
    why="A reordered tensor has the same statistics and often the same shape, so a check of B alone cannot find it.",
    fix=CHECK_CONVERTER,
)
TENSOR_REPLACED = _rule(
    "diff-tensor-replaced",
    "error",
    "values",
    what="Checks that no tensor changed far more than the others, if the later draft (B) was made from the earlier one "
    "(A). It is an error if an RMSNorm was reset to ones. It is also an error if all three of these hold: the other "
    "tensors are unchanged apart from rounding; its values differ from A's by over 50%; and it has a new dtype or "
    "about the same overall magnitude. Otherwise it is a warning.",
    why="A loader that cannot find a tensor often leaves it at its initial values, which are then saved.",
    fix="Convert A again, unless you trained only this tensor on purpose.",
)
NEW_ERROR = _rule(
    "diff-new-error",
    "error",
    "values",
    what="Checks that `validate` finds no error in the later draft (B) that it does not find in the earlier one (A).",
    why="The conversion or the training run that produced B introduced the error.",
    fix="Follow the finding's hint, which comes from the rule that B fails.",
)
NOTHING_LEARNT = _rule(
    "diff-nothing-learnt",
    "warning",
    "values",
    what="Checks that at least one tensor changed by 0.001% or more, if the later draft (B) has the same settings and "
    "file format as the earlier one (A), and so looks like a later checkpoint of the same training run.",
    why="If two checkpoints of a run have the same weights, the run is not training the model that it saves.",
    fix="Check the learning rate, which parameters require gradients, and that the trainer saves the trained module.",
)

DIFF_RULES: dict[str, Rule] = {rule.slug: rule for rule in rules_in(globals())}
