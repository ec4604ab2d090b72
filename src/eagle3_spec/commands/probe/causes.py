"""Name the likely cause of a low figure, and the command that mends it."""

from collections.abc import Iterator
from pathlib import Path

from eagle3_spec.commands.fix.plan import try_fix
from eagle3_spec.commands.fix.stated import SETTINGS, Stated, with_settings
from eagle3_spec.commands.probe.diagnose import changes, written
from eagle3_spec.commands.probe.recommend import Recommendation
from eagle3_spec.commands.probe.score import Settings
from eagle3_spec.commands.probe.search import is_same_order
from eagle3_spec.engines import DEFAULT_ENGINES
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import Checked, check
from eagle3_spec.spec.taps import ascending
from eagle3_spec.wording import flag, listing, shell_join

_LOW_COVERAGE = 0.5
_WEIGHT_RULES = ("untrained", "weight-scale", "norm-values", "copied-tensor", "head-mismatch")


def map_cause(coverage: float) -> str | None:
    if coverage >= _LOW_COVERAGE:
        return None
    cause = "d2t is stale or belongs to another tokenizer, or the draft was trained on another kind of text"
    return f"The likely cause is the vocabulary map, which covers only {coverage:.0%} of the answers' tokens: {cause}."


def weight_causes(checked: Checked) -> Iterator[str]:
    for finding in checked.report.findings:
        if finding.rule in _WEIGHT_RULES:
            yield f"The likely cause is in the weights ({finding.rule}). {finding.message} {finding.hint}"


def setting_cause(result: Recommendation) -> str:
    best, present = result.best, result.present
    causes = []
    if best.own_embedding != present.own_embedding:
        causes.append("the embedding table")
    if not is_same_order(best, present):
        causes.append("the order of the aux states")
    if ascending(best.taps) != ascending(present.taps):
        causes.append("the taps")
    causes += [name for name in SETTINGS if getattr(best, name) != getattr(present, name)]
    assert result.gain is not None
    effect = f"with {listing(changes(best, present), 5)}, the accept length rises by {result.gain.mean:.2f}"
    return f"The likely cause is {listing(causes, 6)}: {effect} on held-out sequences."


def unknown_cause(is_dead: bool, tried_taps: bool) -> str:
    tried = f"Other {'taps, ' if tried_taps else ''}flags and orders of the aux states do not clearly help."
    untried = "" if tried_taps else " To test the taps, run --diagnose with the target itself."
    if is_dead:
        suspects = "It may be untrained, or belong to another map or another target."
        return f"The draft predicts almost nothing. {tried} {suspects}{untried}"
    suspects = "The draft may have had too little training, or training on other text or for another target."
    return f"The accept length is low. {tried} {suspects}{untried}"


def fix_command(checked: Checked, meant: Settings, result: Recommendation, engine: str | None) -> str:
    """`meant` is what the config says. The command names one engine if the copy cannot suit both."""
    source, target, best = checked.draft.location, checked.options.target, result.best
    assert target is not None
    folder = Path(source.hub.repo.partition("/")[2] if source.hub else str(source.folder))
    out = f"{folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder}-fixed"
    names = [name for name in SETTINGS if getattr(best, name) != getattr(meant, name)]
    reorder, drop = best.taps != ascending(best.taps), meant.own_embedding and not best.own_embedding
    is_stated = reorder or not best.taps == meant.taps == result.present.taps or checked.draft.spec.taps_doubt
    stated = Stated(best.taps if is_stated else None, reorder, drop)
    location, _ = with_settings(source, {name: getattr(best, name) for name in names})
    corrected = check(location, Options("structure", target, report_verdicts=False))
    choices = [(engine,) if engine else DEFAULT_ENGINES, *((key,) for key in DEFAULT_ENGINES)]
    working = next((keys for keys in choices if try_fix(corrected, keys, stated)), choices[0])
    words = ["eagle3-spec", "fix", source.label, out, "--target", target.location.label]
    words += flag("--engine", working[0] if len(working) == 1 else None)
    words += [word for name in names for word in ("--set", f"{name}={written(best, name)}")]
    words += [word for word, is_on in (("--drop-embedding", drop), ("--reorder-fc", reorder)) if is_on]
    return shell_join([*words, *flag("--taps", stated.taps and ",".join(map(str, stated.taps)))])
