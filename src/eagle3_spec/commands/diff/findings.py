"""What goes wrong between two drafts, in fine-tunes and in conversions."""

from collections.abc import Iterator
from dataclasses import dataclass

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.diff.settings import tap_readings
from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.report.diff import SettingChange, TensorChange
from eagle3_spec.report.validation import Finding, Severity
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.paths import dotted, pointer
from eagle3_spec.spec.tensors.stored import FLOATS
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, MAPS
from eagle3_spec.wording import count, listing, show

# What storing the same values in another type does to a tensor, at most.
_CAST, _QUANTISED = 0.01, 0.3
_NEGLIGIBLE = 1e-5
_STALE, _PARTLY_STALE = 0.25, 0.75
_ONLY_ONE = " The weights are the same, so only one of the two can be right."


@dataclass(frozen=True)
class Pair:
    a: Checkpoint
    b: Checkpoint
    settings: dict[str, SettingChange]
    tensors: dict[str, TensorChange]
    """Empty if the weights were not compared."""
    head_follows_map: bool
    """B has another vocabulary map, and its head's rows have moved with their tokens."""

    @property
    def weights(self) -> dict[str, TensorChange]:
        """Those that both drafts have."""
        return {name: item for name, item in self.tensors.items() if item.dtype_a and item.dtype_b and name not in MAPS}

    @property
    def is_conversion(self) -> bool:
        """B holds A's weights, perhaps in another type. The head and the embedding table may have been exchanged."""
        body = [name for name in self.weights if name not in (HEAD, EMBEDDING)]
        return bool(body) and all(map(self.is_kept, body))

    def is_kept(self, name: str) -> bool:
        """Whether B holds A's values of this tensor, perhaps rounded to another type."""
        return self.tensors[name].status == "same" or _is_recast(self.tensors[name])


def _is_recast(change: TensorChange) -> bool:
    types = {change.dtype_a, change.dtype_b}
    limit = _CAST if types <= {*FLOATS.values()} else _QUANTISED
    return len(types) > 1 and change.relative_change is not None and change.relative_change < limit


def _finding(rule: str, severity: Severity, message: str, hint: str, change: SettingChange) -> Finding:
    path = {"pointer": change.pointer, "expected": show(change.a), "actual": show(change.b)}
    return Finding.model_validate({"rule": rule, "severity": severity, "message": message, "hint": hint} | path)


def setting_findings(pair: Pair) -> Iterator[Finding]:
    """Under the same weights, one of the two values is certainly wrong. After more training, a change may be meant."""
    severity: Severity = "error" if pair.is_conversion else "warning"
    same = _ONLY_ONE if pair.is_conversion else ""
    # No tensor's shape shows these settings, so no engine notices if one is lost.
    silent = {name for name, row in pair.a.algorithm.settings.items() if row.changes == "computation"} | {
        "num_attention_heads"
    }
    for name, change in pair.settings.items():
        if name == "taps":
            yield from _tap_findings(pair, change, severity)
        elif name in silent and _is_lost(pair, change):
            rule = "diff-rope-lost" if name.startswith(("rope", "partial_rotary")) else "diff-setting-lost"
            value = f"of type {pair.a.from_weights.rope.kind}" if name == "rope_scaling" else show(change.a)
            hint = f"Copy {name} from A's config to B's, unless B was trained without it. No engine notices the loss."
            yield _finding(rule, severity, f"A has {name} {value}, and B has lost it.{same}", hint, change)
        else:
            message = f"{name} is {show(change.a)} in A and {show(change.b)} in B."
            hint = "No change is needed if you meant this. Otherwise copy the value from A's config."
            if name in silent and pair.is_conversion:
                message += _ONLY_ONE
                hint = "Keep the value that the draft was trained with. `eagle3-spec probe` measures which is better."
            # Changing the dtype is the purpose of many conversions.
            yield _finding("diff-setting-changed", "note" if name == "dtype" else "warning", message, hint, change)
    if "taps" not in pair.settings:
        yield from _lost_lists(pair.a.from_weights, pair.b.from_weights)


def _is_lost(pair: Pair, change: SettingChange) -> bool:
    """A converter that drops the RoPE base often writes transformers' default in its place."""
    fell_back = change.setting in pair.b.from_weights.defaulted - pair.a.from_weights.defaulted
    row = pair.a.algorithm.settings.get(change.setting)
    is_off = row is not None and change.b == row.default
    return fell_back or is_off


def _lost_lists(a: DraftSpec, b: DraftSpec) -> Iterator[Finding]:
    """Each engine reads its own list of ids, so one of them can lose the taps while the draft still means the same."""
    for path, engine in ((item.ids_path, item.title) for item in map(engine_for, DEFAULT_ENGINES)):
        if path and path in a.ids and b.ids.keys() < a.ids.keys() and path not in b.ids and not b.trainer_format.nested:
            message = f"B has lost {dotted(path)}, so {engine} will use its default taps."
            hint = f"`eagle3-spec fix --target` restores the list if {engine} needs it."
            yield Finding(rule="diff-taps-lost", severity="warning", message=message, hint=hint, pointer=pointer(path))


def _tap_findings(pair: Pair, change: SettingChange, severity: Severity) -> Iterator[Finding]:
    one, other = tap_readings(pair.a.from_weights), tap_readings(pair.b.from_weights)
    may_agree = bool(one & other) if one and other else any(map(pair.a.algorithm.could_be_default_taps, one | other))
    shown = [" or ".join(map(show, sorted(taps))) or "the engines' default" for taps in (one, other)]
    message = f"The taps are {shown[0]} in A, and {shown[1]} in B."
    if (doubt := pair.b.from_weights.taps_doubt) and not pair.a.from_weights.taps_doubt:
        hint = "Copy both lists of aux layer ids from A's config, unless B was trained on other taps."
        yield _finding(
            "diff-taps-changed", severity, f"B's lists of aux layer ids no longer agree. {doubt}", hint, change
        )
    elif may_agree:
        hint = "Run `eagle3-spec inspect A B --target TARGET`, which shows the taps of each."
        yield _finding("diff-taps-undecided", "note", f"{message} Only the target shows if these agree.", hint, change)
    elif not other:
        hint = "Restore them with `eagle3-spec fix --taps`, unless B was trained on the default taps."
        yield _finding("diff-taps-lost", severity, f"{message} B's config has lost its aux layer ids.", hint, change)
    else:
        hint = "Keep the taps that B was trained on. `eagle3-spec probe --diagnose` finds them."
        if pair.is_conversion:
            message += _ONLY_ONE
        yield _finding("diff-taps-changed", severity, message, hint, change)


def head_findings(reassigned: int, staleness: float | None) -> Iterator[Finding]:
    if staleness is not None and staleness < _PARTLY_STALE:
        close = "still has" if staleness < _STALE else "is still closest to"
        yield Finding(
            rule="diff-stale-head",
            severity="error" if staleness < _STALE else "warning",
            message=f"B's map gives {count(reassigned, 'row')} of the head another token, but its head {close} A's "
            "rows in their old order. Only one of the two maps can be the one that those rows were trained for.",
            hint="If A is right, restore its d2t and t2d, or reorder the rows for the new map and train the new ones.",
            tensors=[HEAD, "d2t"],
        )


def new_errors(a: CheckResult, b: CheckResult, reported: set[str]) -> Iterator[Finding]:
    """Yield the errors that `validate` finds only in B, unless they concern tensors that are reported already."""
    known = {key for item in a.draft_errors for key in _subjects(a.draft, item.finding)}
    for found in (item.finding for item in b.draft_errors):
        subjects = _subjects(b.draft, found)
        if not subjects <= known and not {name for _, name in subjects} <= reported:
            message = f"B fails the rule {found.rule}, and A does not. {found.message}"
            yield found.model_copy(update={"rule": "diff-new-error", "message": message})


def _subjects(draft: Checkpoint, finding: Finding) -> set[tuple[str, str]]:
    """The finding's rule with each of its tensors, by the names that `diff` uses."""
    own = draft.parsed.trainer_format.tensor_names if draft.has_config else {}
    names = (own.get(name) or draft.algorithm.names.split(name).canonical for name in finding.tensors or [""])
    return {(finding.rule, name) for name in names}


def weight_findings(pair: Pair) -> Iterator[Finding]:
    weights = pair.weights
    if names := [name for name, item in weights.items() if item.status == "changed" and item.relative_change is None]:
        message = f"In {listing(names)}, one of the drafts has NaN or infinite values where the other does not."
        hint = "Run `eagle3-spec validate` on each, and go back to a checkpoint from before the values diverged."
        yield Finding(rule="diff-not-finite", severity="error", message=message, hint=hint, tensors=names)
    is_still = all(item.relative_change is not None and item.relative_change < _NEGLIGIBLE for item in weights.values())
    if weights and is_still and _could_be_a_later_step(pair):
        message = "B's weights are A's. If B is a later checkpoint of the run, nothing was learnt between the two."
        hint = (
            "Check the learning rate, which parameters require gradients, and that the trained module is the one saved."
        )
        yield Finding(rule="diff-nothing-learnt", severity="warning", message=message, hint=hint)


def _could_be_a_later_step(pair: Pair) -> bool:
    """A trainer saves each checkpoint in one form. A conversion changes the form, and is meant to keep the weights."""
    a, b = pair.a, pair.b
    forms = [{t.name: (t.dtype, t.shape, t.file) for t in draft.stored_tensors.values()} for draft in (a, b)]
    is_itself = a.location.label == b.location.label or (a.location.folder and a.location.folder == b.location.folder)
    is_same_config = not pair.settings and (a.from_weights.trainer_format, a.from_weights.ids) == (
        b.from_weights.trainer_format,
        b.from_weights.ids,
    )
    has_same_maps = all(item.status == "same" for name, item in pair.tensors.items() if name in MAPS)
    return forms[0] == forms[1] and has_same_maps and is_same_config and not is_itself
