"""Decide whether to recommend other settings, and write the `fix` command that applies them."""

from dataclasses import dataclass
from pathlib import Path

from eagle3_spec.commands.fix.overrides import SETTABLE, Overrides, with_settings
from eagle3_spec.commands.fix.plan import Plan, plan_fix, try_fix
from eagle3_spec.commands.fix.rewrite import Refusal
from eagle3_spec.commands.probe.search import SearchSpace, Trials, find_best_fit, has_same_tap_order, in_order_of
from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.commands.probe.statistics import Estimate, pooled_gain, pooled_mean
from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.report.probe import MIN_AGREEMENT, MIN_GAIN
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.draft import ascending
from eagle3_spec.wording import flag, listing, shell_join

MIN_HELD_OUT = 4
TOO_FEW_SEQUENCES = (
    f"There are too few sequences to try other settings. Provide at least {2 * MIN_HELD_OUT} different sequences."
)
# In every correct EAGLE-3 draft that was measured, removing the attention lowers the fit by much more than this
# fraction. The fit is the chance that a sampled draft token is accepted (see `Scorer.fit`).
_MIN_FIT_DROP_WITHOUT_ATTENTION = 0.1


@dataclass(frozen=True)
class Recommendation:
    current: Settings
    """The settings with which the draft was measured."""
    best_fit: Settings
    """The settings that fit the searched sequences best."""
    recommended: Settings
    """`current`, with only those changes that the held-out sequences confirm."""
    gain: Estimate | None = None
    """The rise in accept length on the held-out sequences. None if `recommended` equals `current`."""
    is_worth_applying: bool = False
    """True if the gain is statistically significant, and large enough to recommend a `fix` command."""
    predicts_nothing: bool = False
    """True if the draft predicts almost nothing even with `best_fit`."""
    useless_part: str | None = None
    """The part ("MLP" or "attention") that can be removed with little or no loss, which suggests damaged weights."""


def recommend(trials: Trials, current: Settings, space: SearchSpace, needs_attention: bool) -> Recommendation:
    if len(trials.held_out) < MIN_HELD_OUT:
        return Recommendation(current, current, current)
    best_fit = find_best_fit(trials, current, space)
    first_step_agreement = pooled_mean([score.hits[0] for score in trials.held_out_scores(best_fit)]).mean
    if first_step_agreement < MIN_AGREEMENT:
        return Recommendation(current, best_fit, current, predicts_nothing=True)
    # Other settings can partly make up for damaged weights, but recommending them would hide the real cause.
    if useless_part := _find_useless_part(trials, best_fit, needs_attention):
        return Recommendation(current, best_fit, current, useless_part=useless_part)

    recommended = _keep_confirmed_changes(trials, current, best_fit, space)
    from_search = best_fit
    for name in current.later_step_flags:
        recommended = _choose_later_step_flag(trials, recommended, name)
        from_search = from_search.with_value(name, recommended.value(name))
    if recommended == current:
        return Recommendation(current, best_fit, current)
    # `recommended` was chosen partly on the held-out sequences, so its gain there is biased upwards. As an unbiased
    # check, also require a gain from `from_search`, which was chosen without them.
    is_worth_applying = all(_raises_accept_length(trials, new, current) for new in (recommended, from_search))
    gain = _accept_length_gain(trials, recommended, current)
    return Recommendation(current, best_fit, recommended, gain, is_worth_applying)


def _find_useless_part(trials: Trials, settings: Settings, needs_attention: bool) -> str | None:
    """Run the draft without its MLP and without its attention, and return the part that does not help, if any."""
    if trials.confirms(settings.with_value("removed_part", "mlp"), settings):
        return "MLP"
    if not needs_attention:
        return None
    fit_drop = trials.gain(settings, settings.with_value("removed_part", "self_attn"), trials.held_out)
    min_fit_drop = _MIN_FIT_DROP_WITHOUT_ATTENTION * trials.fit(settings, trials.held_out)
    return "attention" if fit_drop.mean + (fit_drop.margin or 0) < min_fit_drop else None


def _keep_confirmed_changes(trials: Trials, current: Settings, best_fit: Settings, space: SearchSpace) -> Settings:
    """Undo each of the search's changes that does not also fit better on the held-out sequences."""

    def choose(changed: Settings, undone: Settings) -> Settings:
        return changed if changed != undone and trials.confirms(changed, undone) else undone

    kept = choose(best_fit, current)
    for name in (*space.first_step_names(current), "taps"):
        kept = choose(kept, kept.with_value(name, current.value(name)))
    # Move each tap back to its current layer, unless that would also undo a confirmed change of order.
    for index, current_tap in enumerate(in_order_of(kept.taps, current.taps)):
        for undone in space.with_tap_moved(kept, index, [current_tap]):
            if has_same_tap_order(undone, kept):
                kept = choose(kept, undone)
    return kept


def _choose_later_step_flag(trials: Trials, settings: Settings, name: str) -> Settings:
    """Flip a flag that does not affect the first draft step, if that improves both the fit and the accept length.

    The fit alone is not enough, because a draft that was trained for only one step may fit either value better.
    """
    flipped = settings.with_value(name, not settings.value(name))
    fits_better = trials.compare(flipped, settings, trials.searched).is_better
    return flipped if fits_better and _raises_accept_length(trials, flipped, settings) else settings


def _accept_length_gain(trials: Trials, new: Settings, old: Settings) -> Estimate:
    return pooled_gain(trials.held_out_accept_lengths(new), trials.held_out_accept_lengths(old))


def _raises_accept_length(trials: Trials, new: Settings, old: Settings) -> bool:
    """Return whether the gain on the held-out sequences is statistically significant and above `MIN_GAIN`."""
    gain = _accept_length_gain(trials, new, old)
    old_length = pooled_mean(trials.held_out_accept_lengths(old)).mean
    return gain.margin is not None and gain.mean > max(gain.margin, MIN_GAIN * old_length)


@dataclass(frozen=True)
class FixAdvice:
    command: str | None
    """None if `fix` cannot help: the draft is a GGUF file, or the draft is correct and the engine misreads it."""
    caveats: list[str]


def advise_fix(validated: CheckResult, in_config: Settings, result: Recommendation, engine: str | None) -> FixAdvice:
    """Return the `fix` command that applies the recommendation. The fix is first tried in memory.

    `in_config` differs from `result.current` if the probe measured an engine that misreads the config.
    """
    if container := validated.draft.location.config_container:
        hint = "Probe the checkpoint that it was converted from, fix that checkpoint, and convert it again."
        return FixAdvice(None, [f"`fix` cannot write a {container.title}. {hint}"])
    corrected = _apply_recommendation(in_config, result)
    names_to_set = [name for name in corrected.changed_names(in_config) if name in SETTABLE]
    taps = corrected.taps if result.recommended.taps != result.current.taps else None
    overrides = Overrides(
        taps,
        reorder_fc=bool(taps and taps != ascending(taps)),
        drop_embedding=in_config.own_embedding and not corrected.own_embedding,
    )
    location, _ = with_settings(validated.draft.location, {name: corrected.value(name) for name in names_to_set})
    options = Options("structure", validated.options.target, report_verdicts=False, ignore=validated.options.ignore)
    requested = (engine,) if engine else DEFAULT_ENGINES
    engines, plan = _plan_for_some_engine(check(location, options), overrides, requested)

    caveats = []
    working_engines = listing(engine_for(key).label for key in engines)
    failing_engines = listing(engine_for(key).label for key in requested if key not in engines)
    if isinstance(plan, str):
        caveats.append(f"`fix` will refuse the command until you resolve this: {plan}")
    elif failing_engines and not (names_to_set or plan.changes):
        caveat = f"{failing_engines} cannot serve this draft as it was trained. Serve it with {working_engines}."
        return FixAdvice(None, [caveat])
    elif failing_engines:
        caveats.append(f"{failing_engines} cannot serve the corrected draft, so the command is for {working_engines}.")

    words = _start_of_command(validated)
    words += flag("--engine", engines[0] if len(engines) == 1 else None)
    for name in names_to_set:
        words += ["--set", f"{name}={corrected.format_value(name)}"]
    words += ["--drop-embedding"] if overrides.drop_embedding else []
    words += flag("--ignore", ",".join(validated.options.ignore))
    words += ["--reorder-fc"] if overrides.reorder_fc else []
    words += flag("--taps", ",".join(map(str, taps or ())))
    return FixAdvice(shell_join(words), caveats)


def _apply_recommendation(in_config: Settings, result: Recommendation) -> Settings:
    """Return the config's settings, with only those changes for which the probe has evidence."""
    new, old = result.recommended, result.current
    corrected = in_config
    for name in new.changed_names(old):
        corrected = corrected.with_value(name, new.value(name))
    if new.taps != old.taps and ascending(new.taps) == ascending(old.taps):
        # The evidence concerns only the order, so the config's layers stay.
        return corrected.with_value("taps", in_order_of(new.taps, in_config.taps))
    return corrected


def _plan_for_some_engine(
    validated: CheckResult, overrides: Overrides, requested: tuple[str, ...]
) -> tuple[tuple[str, ...], Plan | str]:
    """Return (engines, plan) for the requested engines, or else for one default engine that can serve the copy.

    If there is no such engine, return the requested engines and the reason why `fix` refuses.
    """
    try:
        return requested, plan_fix(validated, requested, overrides, validated.draft.location.label)
    except (Refusal, FileFault, CannotCheckError) as error:
        reason = str(error.args[0] if isinstance(error, Refusal) else error)
    if validated.draft.from_weights.taps_ambiguity and not overrides.taps:  # no engine helps if the taps are ambiguous
        return requested, reason
    for key in DEFAULT_ENGINES:
        if plan := try_fix(validated, (key,), overrides):
            return (key,), plan
    return requested, reason


def _start_of_command(validated: CheckResult) -> list[str]:
    source = validated.draft.location
    target = validated.options.target
    assert target is not None
    folder = Path(source.hub.repo.partition("/")[2] if source.hub else str(source.folder))
    if Path.cwd() in folder.parents:
        folder = folder.relative_to(Path.cwd())
    draft_config = flag("--draft-config", source.draft_config)
    return ["eagle3-spec", "fix", source.label, f"{folder}-fixed", *draft_config, "--target", target.location.label]
