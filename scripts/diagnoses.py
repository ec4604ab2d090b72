"""Diagnose three trained drafts, each from its right config and from six wrong ones, and print the table of the docs.

python scripts/diagnoses.py GOLDEN TRAINED [NAME ...]

GOLDEN holds smollm2-draft and gpt2-draft. TRAINED holds `slow`, from scripts/train_draft.py.
"""

import sys
import tempfile
from pathlib import Path

from eagle3_spec import fix_checkpoint, probe_checkpoint

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The target, the trained taps, base and norm_before_residual, and taps that are far off.
DRAFTS = {
    "smollm2-draft": (SMALL, [2, 15, 27], 1e5, False, [5, 10, 20]),
    "gpt2-draft": ("openai-community/gpt2", [3, 8, 10], 1e6, True, [1, 4, 7]),
    "slow": (SMALL, [4, 12, 25], 1e5, False, [8, 17, 21]),
}
COLUMNS = ("Draft", "Advice for the right config", "Conclusive", "Wrongly", "True tap in its set", "Layers in a set")
COLUMNS += ("Wrong starts with advice", "Wrong starts with the exact settings")


def wrong_starts(taps, flag, far):
    low, middle, high = taps
    shifted = ([tap + by for tap in taps] for by in (-1, 1))
    yield from ({"taps": other} for other in (*shifted, [low, middle - 3, high], far))
    yield from ({"settings": other} for other in ({"rope_theta": 1e4}, {"norm_before_residual": not flag}))


def diagnoses(folder, scratch):
    """The right config comes first."""
    target, taps, _, flag, far = DRAFTS[folder.name]
    answers = folder.with_suffix(".answers.jsonl")
    for index, change in enumerate([None, *wrong_starts(taps, flag, far)]):
        start = scratch / f"{folder.name}-{index}" if change else folder
        if change:
            misconfigure(folder, start, change)
        found = probe_checkpoint(start, target, prompts=answers if answers.exists() else None, diagnose=True).diagnosis
        print(folder.name, change, found.model_dump(exclude={"ranking", "by_layer"}), file=sys.stderr, flush=True)
        yield found


def misconfigure(folder, out, change):
    """Without a target, since no engine serves GPT-2 with a draft."""
    fix_checkpoint(folder, out, engines=["vllm"], **change)


def row(name, found):
    _, taps, theta, flag, _ = DRAFTS[name]
    trained = (taps, theta, flag, name == "gpt2-draft")
    exact = [(item.taps, item.rope_theta, item.norm_before_residual, item.norm_output) == trained for item in found]
    sets = [pair for item in found for pair in zip(taps, item.tap_ranges or [[]] * 3, strict=True)]
    return (
        name,
        "yes" if found[0].mends else "none",
        f"{sum(item.conclusive for item in found)} of {len(found)}",
        sum(item.conclusive and not is_exact for item, is_exact in zip(found, exact, strict=True)),
        f"{sum(tap in layers for tap, layers in sets)} of {len(sets)}",
        f"{sum(len(layers) for _, layers in sets) / len(sets):.1f}",
        f"{sum(bool(item.mends) for item in found[1:])} of {len(found) - 1}",
        f"{sum(exact[1:])} of {len(found) - 1}",
    )


def main(golden, trained, *names):
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or DRAFTS:
            found = list(diagnoses(Path(golden if name.endswith("-draft") else trained, name), Path(scratch)))
            print(f"| {' | '.join(map(str, row(name, found)))} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[2:] else sys.exit(__doc__)
