"""A verdict is the difference between what an engine builds and what the draft means."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from eagle3_spec.engines.base import Engine, Issue, Model, Raises
from eagle3_spec.engines.case import Case
from eagle3_spec.engines.loading import weight_issues
from eagle3_spec.engines.taps import Taps, could_be_default, shifted
from eagle3_spec.report import Verdict, VerdictName
from eagle3_spec.spec.frequencies import amplitude, frequencies
from eagle3_spec.spec.rope import DEFAULT_THETA
from eagle3_spec.wording import clip, listing, show

_WORST_FIRST: tuple[VerdictName, ...] = ("fails", "degrades", "unknown")
# Faults whose effect does not depend on the engine.
_REFUSED = (
    *("config-missing", "config-syntax", "file-unreadable", "file-placeholder", "limit-exceeded", "unsafe-pickle"),
    *("not-eagle3", "weights-missing", "file-truncated", "file-corrupt", "config-field", "number-type"),
    *("head-counts", "rope-settings", "layer-settings"),
)
_SERVED_WRONG = (
    *("rope-conflict", "tensor-dtype", "quantisation-config", "fp8-scales", "scale-values", "map-duplicates"),
    *("non-finite", "all-zero", "float16-overflow", "file-checksum", "forward-pass"),
)
_UNMODELLED = ("rope_is_neox_style", "is_causal")
_UNREAD_FIELDS = ("/step_num", "/target_model_type")
_WIDEST_HEAD = 4096


@dataclass(frozen=True)
class Judgement:
    engine: Engine
    issues: list[Issue]
    """Under the engine's default flags."""
    lasting: list[Issue]
    """Those that remain under the flags that `launch` prints."""
    taps: Taps | None = None

    @property
    def name(self) -> VerdictName:
        return next((kind for kind in _WORST_FIRST if any(issue.kind == kind for issue in self.issues)), "ok")

    @property
    def obstacles(self) -> list[Issue]:
        """What no flag mends."""
        return [issue for issue in self.lasting if issue.kind != "unknown"]

    def verdict(self) -> Verdict:
        issues = sorted(self.issues, key=lambda issue: _WORST_FIRST.index(issue.kind))
        return Verdict(
            version=self.engine.version,
            evidence=self.engine.evidence,
            verdict=self.name,
            taps=None if self.taps is None else list(self.taps),
            reasons=[issue.reason for issue in issues if issue.kind != "unknown"],
            undecided=[issue.reason for issue in issues if issue.kind == "unknown"],
            flags_mend=self.name in ("fails", "degrades") and not self.obstacles,
        )


def refusal(engine: Engine, errors: list[str], otherwise: str) -> Judgement:
    """For files that give no draft to read."""
    causes = [rule for rule in errors if rule in (*_REFUSED, "shard-index")]
    issue = (
        Issue("fails", f"it cannot load these files ({causes[0]})", causes[0])
        if causes
        else Issue("unknown", otherwise)
    )
    return Judgement(engine, [issue], [issue])


def judge(engine: Engine, case: Case) -> Judgement:
    return Judgement(engine, _issues(engine, case, False), _issues(engine, case, True), _captured(engine, case, False))


def _issues(engine: Engine, case: Case, flagged: bool) -> list[Issue]:
    issues: list[Issue] = []
    try:
        _refuse_broken_files(case)
        model = engine.build(case, flagged)
        # Extended one by one, so that what was found before a raise is kept.
        issues.extend(_config_issues(case))
        issues.extend(_target_issues(engine, case, model))
        issues.extend(engine.quirks(case, model, flagged))
        issues.extend(weight_issues(engine, case, model))
        issues.extend(_setting_issues(case, model))
        issues.extend(_tap_issues(engine, case, model, flagged))
        issues.extend(_value_issues(case))
    except Raises as raised:
        issues.append(raised.issue)
    return issues


def _refuse_broken_files(case: Case) -> None:
    for finding in case.errors(*_REFUSED):
        if finding.pointer not in _UNREAD_FIELDS:
            raise Raises(f"it cannot load these files ({finding.rule})", finding.rule)
    if (weights := case.checkpoint.weights) and not weights.complete:
        raise Raises("it cannot read every weights file", "shard-index")


def _value_issues(case: Case) -> Iterator[Issue]:
    for finding in case.errors(*_SERVED_WRONG):
        yield Issue("degrades", f"it serves the broken draft without a word ({finding.rule})", finding.rule)
    if any("d2t" in finding.tensors[0] for finding in case.errors("map-placeholder")):
        yield Issue("degrades", "it proposes only the lowest token ids", "map-placeholder")
    if case.errors("map-agreement"):
        yield Issue("unknown", "it follows d2t, which t2d contradicts", "map-agreement")


def _config_issues(case: Case) -> Iterator[Issue]:
    spec = case.declared
    if any(finding.rule == "model-type" for finding in case.findings):
        yield Issue("unknown", f"it may not know the model_type {clip(spec.model_type)}", "model-type")
    if case.errors("tensor-parallel"):
        yield Issue("fails", "it cannot split the model over that many GPUs", "tensor-parallel")
    if unmodelled := [key for key in _UNMODELLED if case.parsed.data.get(key) is False]:
        yield Issue("unknown", f"{unmodelled[0]} is false, which only one engine reads and the contract does not cover")


def _target_issues(engine: Engine, case: Case, model: Model) -> Iterator[Issue]:
    if (target := case.target) is None:
        yield Issue("unknown", "the taps, width, context and dtype need the target")
        return
    if target.architecture in engine.refused_targets:
        yield Issue("fails", f"its {target.architecture} cannot hand over aux states")
    elif target.architecture not in engine.targets:
        yield Issue(
            "unknown", f"{clip(target.architecture) or 'the target'} is not known to hand over aux states in it"
        )
    if case.errors("target-hidden-size"):
        yield Issue("fails", "the target's states have another width than the draft reads", "target-hidden-size")
    if model.spec.vocab_size < target.vocab_size:
        yield Issue("unknown", "the target has tokens beyond the draft's vocab_size", "target-vocab")
    if case.maps_overshoot(target.vocab_size) and not case.errors("map-absolute", "map-range"):
        yield Issue("degrades", "the draft proposes tokens that the target does not have", "target-vocab")
    if case.rope_is_in_doubt:
        yield Issue("unknown", f"it uses the RoPE base {DEFAULT_THETA:g}, since the config states none", "target-rope")


def _setting_issues(case: Case, model: Model) -> Iterator[Issue]:
    meant, built = case.layout.spec, model.spec
    for flag in ("norm_before_residual", "norm_output"):
        if getattr(meant, flag) != getattr(built, flag):
            reason = f"it ignores {flag}" if getattr(meant, flag) else f"it reads an absent {flag} as true"
            yield Issue("degrades", reason, place=meant.place(flag))
    longest = case.target.context if case.target else meant.rope.max_length
    windows = [{layer: size for layer, size in spec.windows.items() if size < longest} for spec in (meant, built)]
    if windows[0] != windows[1]:
        yield Issue("degrades", "it ignores the sliding window", place=meant.place("sliding_window"))
    if meant.head_dim == built.head_dim <= _WIDEST_HEAD and (differences := _rope_differences(case, model)):
        yield Issue(
            "degrades",
            f"its RoPE has another {listing(differences)} than the config means",
            place=meant.place("rope_theta"),
        )


def _rope_differences(case: Case, model: Model) -> list[str]:
    meant, built = case.layout.spec, model.spec
    if meant.rotary_width != built.rotary_width:
        return ["width"] if meant.mla == built.mla else []
    ours, theirs = (frequencies(spec.rope, min(spec.rotary_width, _WIDEST_HEAD), 1) for spec in (meant, built))
    same = {
        "base or scaling": all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(ours, theirs, strict=True)),
        "amplitude": math.isclose(amplitude(meant.rope), model.amplitude, rel_tol=1e-3),
    }
    return [what for what, equal in same.items() if not equal]


def _captured(engine: Engine, case: Case, flagged: bool) -> Taps | None:
    """Ids that repeat, or that match no layer, are skipped without a word."""
    if not case.declared.use_aux_hidden_state:
        return ()
    if (asked := engine.taps(case, flagged)) is None:
        return None
    last = engine.last_tap(case, case.target.layers) if case.target else max(asked)
    return tuple(sorted({tap for tap in asked if 0 <= tap <= last}))


def _tap_issues(engine: Engine, case: Case, model: Model, flagged: bool) -> Iterator[Issue]:
    spec, trained, taps = case.declared, case.trained, _captured(engine, case, flagged)
    if not spec.use_aux_hidden_state:
        return
    place, rule = spec.place("num_aux_hidden_states"), "taps-ambiguous" if trained.doubt else None
    if taps is not None and len(taps) != model.spec.num_aux_hidden_states:
        reason = f"it captures the taps {show(taps)}, but builds fc for {model.spec.num_aux_hidden_states}"
        yield Issue("fails", reason, "target-taps", place)
    elif taps is not None and trained.taps is not None and taps != trained.taps:
        why = (
            f". {trained.doubt[:-1]}"
            if trained.doubt
            else ""
            if engine.reads_ids(case)
            else ", since it finds no ids where it looks"
        )
        yield Issue("degrades", f"it captures the taps {show(taps)}, not {show(trained.taps)}{why}", rule, place)
    elif taps is None and not engine.reads_ids(case) and not trained.is_default and not flagged:
        # Even without the target, ids can rule out the default under either numbering.
        ids = tuple(sorted(spec.nested_ids or ()))
        if not any(map(could_be_default, [trained.taps] if trained.taps else [ids, shifted(ids)])):
            yield Issue("degrades", "it finds no ids where it looks, and captures its default taps", rule, place)
