"""Measure how often `probe --diagnose` finds the settings that a draft was trained with, and print the docs' table.

    python -m scripts.diagnoses GOLDEN TRAINED [NAME ...]

Each of three trained drafts is diagnosed with its correct config and with six wrong configs. The folder GOLDEN holds
smollm2-draft and gpt2-draft. The folder TRAINED holds the draft `slow` from scripts/train_draft.py.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from eagle3_spec import fix_checkpoint, probe_checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Draft(NamedTuple):
    """A draft's target, and the settings that the draft was trained with."""

    target: str
    taps: list[int]
    distant_taps: list[int]
    """Wrong taps that are far from the trained ones."""
    rope_theta: float = 1e5
    norm_before_residual: bool = False
    norm_output: bool = False


DRAFTS = {
    "smollm2-draft": Draft(SMOLLM2, [2, 15, 27], [5, 10, 20]),
    "gpt2-draft": Draft(
        "openai-community/gpt2", [3, 8, 10], [1, 4, 7], 1e6, norm_before_residual=True, norm_output=True
    ),
    "slow": Draft(SMOLLM2, [4, 12, 25], [8, 17, 21]),
}
COLUMNS = (
    "Draft",
    "Fix suggested for the correct config",
    "Conclusive",
    "Conclusive but wrong",
    "Trained tap among the candidates",
    "Candidates for each tap",
    "Wrong configs with a suggested fix",
    "Wrong configs with the trained settings found",
)


def wrong_configs(draft: Draft) -> list[dict]:
    """Return the arguments with which `fix_checkpoint` writes each wrong config."""
    low, middle, high = draft.taps
    return [
        {"taps": [low - 1, middle - 1, high - 1]},
        {"taps": [low + 1, middle + 1, high + 1]},
        {"taps": [low, middle - 3, high]},
        {"taps": draft.distant_taps},
        {"settings": {"rope_theta": 1e4}},
        {"settings": {"norm_before_residual": not draft.norm_before_residual}},
    ]


def diagnose(folder: Path, scratch: Path):
    """Yield the diagnosis for the correct config, and then for each wrong config."""
    draft = DRAFTS[folder.name]
    answers = folder.with_suffix(".answers.jsonl")
    prompts = answers if answers.exists() else None
    for index, change in enumerate([None, *wrong_configs(draft)]):
        source = folder
        if change:
            source = scratch / f"{folder.name}-{index}"
            fix_checkpoint(
                folder, source, engines=["vllm"], **change
            )  # no target, because no engine serves GPT-2's draft
        diagnosis = probe_checkpoint(source, draft.target, prompts=prompts, diagnose=True).diagnosis
        print(folder.name, change, diagnosis.model_dump(exclude={"ranking", "by_layer"}), file=sys.stderr, flush=True)
        yield diagnosis


def table_row(name: str, diagnoses: list) -> list[str]:
    draft = DRAFTS[name]
    of_correct_config, *of_wrong_configs = diagnoses

    def is_exact(diagnosis) -> bool:
        settings = ("taps", "rope_theta", "norm_before_residual", "norm_output")
        return all(getattr(diagnosis, setting) == getattr(draft, setting) for setting in settings)

    def share(outcomes: list[bool]) -> str:
        return f"{sum(outcomes)} of {len(outcomes)}"

    # Each trained tap, with the layers that a diagnosis could not tell apart for it.
    candidates = [
        pair for diagnosis in diagnoses for pair in zip(draft.taps, diagnosis.tap_ranges or [[]] * 3, strict=True)
    ]
    return [
        name,
        "yes" if of_correct_config.mends else "none",
        share([diagnosis.conclusive for diagnosis in diagnoses]),
        str(sum(diagnosis.conclusive and not is_exact(diagnosis) for diagnosis in diagnoses)),
        share([tap in layers for tap, layers in candidates]),
        f"{sum(len(layers) for _, layers in candidates) / len(candidates):.1f}",
        share([bool(diagnosis.mends) for diagnosis in of_wrong_configs]),
        share([is_exact(diagnosis) for diagnosis in of_wrong_configs]),
    ]


def main(golden: str, trained: str, *names: str) -> None:
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or DRAFTS:
            folder = Path(golden if name.endswith("-draft") else trained, name)
            diagnoses = list(diagnose(folder, Path(scratch)))
            print(f"| {' | '.join(table_row(name, diagnoses))} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
