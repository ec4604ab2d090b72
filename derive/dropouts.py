"""Notice a target class that captures states in one release and not in the next.

The cause is either a change in the engine, or code that the derivation no longer understands. Someone has to read the
class's source to tell which.
"""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

_OUTCOMES = {
    "refused": "is refused in {version}",
    "undetermined": "is undetermined in {version}, although that release still registers it",
}


def dropped_classes(folder: Path, versions: Sequence[str]) -> list[str]:
    """Return a sentence for each class that stops capturing.

    `folder` holds the facts of one engine and has its name. `versions` runs from the oldest release to the newest.
    """
    facts = {version: json.loads((folder / f"{version}.json").read_text()) for version in versions}
    sentences = []
    for older, newer in pairwise(versions):
        capturing = {name for group in facts[older]["targets"] for name in group["classes"]}
        for key, outcome in _OUTCOMES.items():
            sentences += [
                f"{name} captures states in {folder.name} {older}, but {outcome.format(version=newer)}."
                for name in sorted(capturing.intersection(facts[newer][key]))
            ]
        listed = {name for group in facts[newer]["targets"] for name in group["classes"]}
        if removed := sorted(capturing - listed - {name for key in _OUTCOMES for name in facts[newer][key]}):
            sentences.append(f"{folder.name} {newer} no longer registers {', '.join(removed)}.")
    return sentences
