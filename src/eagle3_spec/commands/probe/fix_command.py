"""The `fix` command that carries out the probe's advice. It is tried in memory before it is printed."""

from dataclasses import dataclass
from pathlib import Path

from eagle3_spec.commands.fix.overrides import SETTABLE, Overrides, with_settings
from eagle3_spec.commands.fix.plan import Plan, plan_fix, try_fix
from eagle3_spec.commands.fix.rewrite import Refusal
from eagle3_spec.commands.probe.recommend import Recommendation
from eagle3_spec.commands.probe.search import in_order_of
from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.draft import ascending
from eagle3_spec.wording import flag, listing, shell_join


@dataclass(frozen=True)
class Mend:
    command: str | None
    """None for a GGUF, and if the draft is right as it is and only the engine is not."""
    caveats: list[str]


def mend_for(checked: CheckResult, meant: Settings, result: Recommendation, engine: str | None) -> Mend:
    """`meant` is what the config says, which differs from what was measured if the engine misreads it."""
    if container := checked.draft.location.config_container:
        advice = "Probe the checkpoint that it came from, mend that, and convert it."
        return Mend(None, [f"`fix` writes no {container.title}. {advice}"])
    trained = _trained(meant, result)
    names = [name for name in trained.changed_fields(meant) if name in SETTABLE]
    taps = trained.taps if result.recommended.taps != result.present.taps else None
    stated = Overrides(taps, bool(taps and taps != ascending(taps)), meant.own_embedding and not trained.own_embedding)
    location, _ = with_settings(checked.draft.location, {name: getattr(trained, name) for name in names})
    corrected = check(
        location, Options("structure", checked.options.target, report_verdicts=False, ignore=checked.options.ignore)
    )
    wanted = (engine,) if engine else DEFAULT_ENGINES
    engines, plan = _engines_for(corrected, stated, wanted)
    others, serving = (listing(engine_for(key).label for key in keys) for keys in (set(wanted) - set(engines), engines))
    if isinstance(plan, str):
        caveats = [f"`fix` will refuse the command until this is settled: {plan}"]
    elif others and not (names or plan.changes):
        return Mend(None, [f"{others} cannot serve this draft as it was trained. Serve it with {serving}."])
    else:
        caveats = [f"{others} cannot serve the mended draft, so the command is for {serving}."] if others else []
    words = [*_fix_words(checked), *flag("--engine", engines[0] if len(engines) == 1 else None)]
    words += [word for name in names for word in ("--set", f"{name}={trained.written(name)}")]
    words += ["--drop-embedding"] if stated.drop_embedding else []
    words += flag("--ignore", ",".join(checked.options.ignore))
    words += ["--reorder-fc"] if stated.reorder_fc else []
    return Mend(shell_join([*words, *flag("--taps", taps and ",".join(map(str, taps)))]), caveats)


def _trained(meant: Settings, result: Recommendation) -> Settings:
    """The config's settings, with only those changes for which there is evidence."""
    trained, new, old = meant, result.recommended, result.present
    for field in new.changed_fields(old):
        trained = trained.with_value(field, getattr(new, field))
    if new.taps != old.taps and ascending(new.taps) == ascending(old.taps):
        return trained.with_value("taps", in_order_of(new.taps, meant.taps))
    return trained


def _engines_for(
    checked: CheckResult, stated: Overrides, wanted: tuple[str, ...]
) -> tuple[tuple[str, ...], Plan | str]:
    """The wanted engines, or else one that can serve the copy. With them, the plan or the reason why there is none."""
    try:
        return wanted, plan_fix(checked, wanted, stated, checked.draft.location.label)
    except (Refusal, FileFault, CannotCheckError) as error:
        reason = str(error.args[0] if isinstance(error, Refusal) else error)
    if checked.draft.from_weights.taps_doubt and not stated.taps:  # then the config is at fault, and not the engine
        return wanted, reason
    plans = (((key,), try_fix(checked, (key,), stated)) for key in DEFAULT_ENGINES)
    return next(((keys, plan) for keys, plan in plans if plan), (wanted, reason))


def _fix_words(checked: CheckResult) -> list[str]:
    source, target = checked.draft.location, checked.options.target
    assert target is not None
    folder = Path(source.hub.repo.partition("/")[2] if source.hub else str(source.folder))
    out = f"{folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder}-fixed"
    return ["eagle3-spec", "fix", source.label, out, "--target", target.location.label]
