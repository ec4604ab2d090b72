"""The types through which an algorithm tells `init` how to write a config for each of its trainers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import listing, show

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.target import Target

Config = dict[str, Any]

FROM_TARGET = "copied from the target"

# The files and folders that the printed commands share. Only TRAINING_DATA must exist beforehand.
TRAINING_DATA = "train.jsonl"
VOCABULARY_MAP = "vocab/map"
"""The path of the files that `vocab` writes, without their suffixes."""
RUN_FOLDER = "run"


@dataclass(frozen=True)
class Choice:
    """One decision about the new config. `str()` gives the line that `init` prints for it."""

    values: Config
    """The chosen values, by their keys in a standard config."""
    reason: str
    subject: str | None = None
    """The text to print before the reason. By default, that is the keys and their values."""

    def __str__(self) -> str:
        subject = self.subject or listing((f"{key} {show(value)}" for key, value in self.values.items()), 8)
        return f"{subject}: {self.reason}."


@dataclass(frozen=True)
class Reference:
    """The existing draft or profile that `--like` names."""

    name: str
    spec: DraftSpec


@dataclass(frozen=True)
class Step:
    """One thing to do after `init`, with the shell commands that do it."""

    text: str
    commands: list[str]


@dataclass(frozen=True)
class NewDraft:
    """What the commands after `init` need to know."""

    spec: DraftSpec
    config_path: str
    target: "Target"
    target_name: str
    """The target's Hub id or folder, or a placeholder."""
    gpus: int
    """A number of GPUs that the target can be split over."""


@dataclass(frozen=True)
class TrainingSteps:
    """A trainer's own commands, and the arguments with which eagle3-spec then reads its result."""

    steps: list[Step]
    result: str
    """The folder that `validate` checks."""
    checkpoint: str
    """The folder that `fix` exports."""
    flags: list[str] = field(default_factory=list)
    """The flags that both commands need."""
    fix_flags: list[str] = field(default_factory=list)


def speculators_header(architecture: str, algorithm: str, draft_tokens: int, target: "Target") -> Config:
    """Return the keys of a speculators config that name the algorithm and the target."""
    hub = target.location.hub
    target_name = hub.repo if hub and not hub.file else None  # a subfolder has no Hub id
    return {
        "architectures": [architecture],
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_tokens}],
            "verifier": {"architectures": [target.spec.architecture], "name_or_path": target_name},
        },
    }


@dataclass(frozen=True, kw_only=True)
class Trainer:
    title: str
    build_config: Callable[[Config, "Target"], Config]
    """A function that arranges the chosen values in the trainer's config format."""
    choose_taps: Callable[[TargetSpec, Taps | None, Reference | None, "Trainer"], list[Choice]]
    """A function that chooses the taps, or checks the user's, and returns them under the trainer's keys."""
    steps: Callable[[NewDraft], TrainingSteps]
    choose_own_settings: Callable[[TargetSpec, Reference | None], list[Choice]] = lambda *_: []
    """A function that chooses the settings that only this algorithm has."""
    options: tuple[str, ...]
    """The optional settings that the trainer supports, and that mean the same to it as to the engines.

    `--like` copies these, and `--set` accepts them.
    """
    own_settings: tuple[str, ...] = ()
    """The keys that `choose_own_settings` chooses. `--set` accepts them."""
    fixed_flags: tuple[str, ...] = ()
    """The flags whose value follows from the algorithm, so that `--like` does not copy them."""
    options_on_request: tuple[str, ...] = ()
    """More settings that the trainer supports. `--set` accepts them, but `--like` does not copy them."""
    exclusive_options: tuple[str, ...] = ()
    """Options that cannot be combined. If the reference has several of them, only the first is kept."""
    misread_settings: Mapping[str, str] = field(default_factory=dict)
    """The settings that mean something else to the trainer than to the engines, each with an explanation."""
    own_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The options that the trainer turns on if it writes the config itself."""
    cautions: Callable[[DraftSpec], Iterable[str]] = lambda spec: ()
    """A function that names the trainer's known problems with such a draft."""
    sglang_version: str | None = None
    """The SGLang release that the trainer runs the target in, if any. That release decides what the layer ids mean."""
    tap_count: int | None = None
    """The number of taps that the trainer requires, or None if it supports any number."""
    trains_mla: bool = False
    saves_embedding: bool = False
    """Whether the trainer's checkpoints contain a copy of the target's embedding table."""
    needs_full_vocabulary: bool = False
    full_vocabulary_reason: str | None = None
    """If set, the draft gets the target's full vocabulary by default, for this reason."""
