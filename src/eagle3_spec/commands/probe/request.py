"""The arguments of one probe, once they are checked."""

from dataclasses import dataclass
from pathlib import Path

from eagle3_spec.checkpoint.target import Target
from eagle3_spec.commands.probe.prompts import Prompt
from eagle3_spec.spec.draft import Taps


@dataclass(frozen=True)
class Request:
    target: Target
    prompts: list[Prompt]
    hidden_states: Path | None
    captured_taps: Taps | None
    steps: int
    diagnose: bool
    min_accept_length: float | None
    device: str
    dtype: str | None
    trust_remote_code: bool
    engine: str | None
