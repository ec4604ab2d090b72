"""The draft or profile that `--like` names."""

from eagle3_spec.algorithms.training import Choice, Reference, Trainer
from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import SourceLike, locate
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.profiles import is_profile, load_profile
from eagle3_spec.rules.runner import check
from eagle3_spec.spec import schemas
from eagle3_spec.wording import listing, printable, suggestion

_NAMES = {"mla": "MLA attention", "windows": "sliding window", "num_hidden_layers": "further layers"}


def open_reference(given: SourceLike) -> Reference:
    try:
        location = load_profile(given).as_config_file() if is_profile(given) else locate(given)
    except UsageError as error:
        raise UsageError(f"--like: {error}{suggestion(str(given), schemas.PROFILES)}") from None
    checked = check(location, Options("config"))
    if problem := next((f"{item.finding.message} {item.finding.hint}" for item in checked.draft_errors), None):
        raise UsageError(printable(f"--like needs a sound draft, and {given} is not one. {problem}"))
    if checked.draft.unsupported:
        raise UsageError(printable(f"--like cannot follow {given}. {checked.draft.unsupported}"))
    return Reference(str(given), checked.draft.from_weights)


def options_like(reference: Reference, trainer: Trainer) -> list[Choice]:
    """What the reference has beyond the classic draft, as far as the trainer can train it."""
    spec = reference.spec
    has = {key: getattr(spec, key) for key in (*spec.layer_flags(), "windows") if getattr(spec, key)}
    has |= {"num_hidden_layers": spec.num_hidden_layers} if spec.num_hidden_layers > 1 else {}
    kept = {key: value for key, value in has.items() if key in trainer.options}
    for key in [key for key in trainer.exclusive_options if key in kept][1:]:
        del kept[key]
    choices = [Choice(kept, f"as in {reference.name}")] if kept else []
    if dropped := [_NAMES.get(key, key) for key in has if key not in kept]:
        reason = f"left out, although {reference.name} has it, since init cannot write it for {trainer.title}"
        choices.append(Choice({}, reason, listing(dropped, len(dropped))))
    return choices
