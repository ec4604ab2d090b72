"""Rules that compare a config with what a SpecForge training state records. They do not apply to an export."""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Blocked
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.training_record import TrainingRecord
from eagle3_spec.wording import clip, count

FAMILY = Family("training")
_SHOWN_DIGITS = 12


def training_record(run: Run) -> TrainingRecord:
    """Return what the training state records. Skip the rule for any other kind of checkpoint."""
    if not run.draft.location.is_training_state:
        raise Skipped("explained", "applies only to a SpecForge training state")
    if not run.draft.has_config:
        raise run.draft.blocked()
    if run.draft.training_record is None:
        raise Blocked("the training state could not be read")
    return run.draft.training_record


# The engines' own problems with another config say nothing about the draft. The effect "unreadable" hides them.
@Rule("trained-config", FAMILY, "error", "config", effect="unreadable")
def trained_config(run: Run) -> Iterator[Problem]:
    """Checks that the config is the file that the training run was started with.

    A SpecForge training state has no config, but records that file's SHA-256. A copy with other line endings or
    indentation counts as the same file. If the state records no hash, the finding is a note.

    Why: A config with other taps or another RoPE base fits the weights just as well, and the draft then silently
    predicts badly. An export no longer has the hash, so only the training state can show the mistake.
    Fix: Give the original file with `--draft-config`. To change a setting after training, use `eagle3-spec fix --set`.
    """
    recorded = training_record(run).config
    if recorded is None:
        message = (
            "The training state does not record which config it was trained with, so eagle3-spec cannot confirm "
            "that this config has the trained taps and RoPE settings."
        )
        hint = "Check that this is the run's own config. `eagle3-spec probe --diagnose` measures which taps fit."
        yield Problem(message, hint, severity="note")
    elif not run.draft.has_trained_config:
        message = (
            f"This is not the config that the draft was trained with. The run used {clip(recorded.path, 300)}, which "
            f"had {count(recorded.size, 'byte')} and a SHA-256 that starts with {recorded.sha256[:_SHOWN_DIGITS]}. If "
            "the taps or the RoPE settings differ, the draft loads without an error and predicts badly."
        )
        hint = (
            "Give that file, unchanged, with --draft-config. Even another order of the keys changes the hash, so the "
            "config of an export does not match. If the original is lost and you are sure of every setting, add "
            "--ignore trained-config to `validate`, `probe` and `fix`."
        )
        yield Problem(message, hint, expected=f"SHA-256 {clip(recorded.sha256)}", actual="another file")


@Rule("trained-settings", FAMILY, "warning", "config", fixable=True)
def trained_settings(run: Run) -> Iterator[Problem]:
    """Checks that the config of a training state has no setting that SpecForge ignores.

    The other rules and the engines' verdicts describe the draft as it was trained, without that setting.

    Why: `specforge export` copies the setting into the release. An engine that obeys it then computes something that
    the draft was not trained for.
    Fix: Export the draft with `eagle3-spec fix`, which removes the setting.
    """
    training_record(run)
    paths = {value.ignored_setting: value.path for value in reversed(run.draft.trained_values) if value.ignored_setting}
    for name, path in paths.items():
        message = f"The config sets {name}, but SpecForge ignores that setting, so the draft was trained without it."
        hint = "Export the draft with `eagle3-spec fix`, which removes the setting."
        after_fix = "Do not use `specforge export`, which keeps the setting."
        yield Problem(message, f"{hint} {after_fix}", path, hint_after_fix=after_fix)
