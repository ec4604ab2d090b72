"""Find the changes in a new release that someone has to review by reading the engine's source."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from derive.wheels import source_of

HASHES = Path(__file__).with_name("read_by_hand.json")
"""For each group of our modules, the engine files that they imitate, with each file's hash when it was last read."""


def changed_sources(newest: dict[str, str]) -> Iterator[str]:
    """Yield a message for each file in `HASHES` that has changed. `newest` has the newest version of each engine."""
    for our_modules, hashes in json.loads(HASHES.read_text()).items():
        for name, old_hash in hashes.items():
            engine = name.partition("/")[0]
            path = source_of(engine, newest[engine]) / name.removeprefix("llama.cpp/")
            new_hash = hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.exists() else "missing"
            if new_hash != old_hash:
                yield f"{name} has changed (new hash: {new_hash}). Check that it still matches {our_modules}."


def dropped_classes(folder: Path, older: str, newer: str) -> Iterator[str]:
    """Yield a message for each target class that captures states in the older release but not in the newer release.

    Either the engine has changed, or derive/ no longer understands the class. `folder` holds one engine's facts.
    """
    engine = folder.name
    old_facts, new_facts = (json.loads((folder / f"{version}.json").read_text()) for version in (older, newer))
    dropped = _capturing_classes(old_facts) - _capturing_classes(new_facts)
    for name in sorted(dropped.intersection(new_facts["refused"])):
        yield f"{name} captures states in {engine} {older}, but not in {newer}."
    for name in sorted(dropped.intersection(new_facts["undetermined"])):
        yield f"{name} captures states in {engine} {older}, but could not be analysed in {newer}, which still has it."
    if removed := sorted(dropped.difference(new_facts["refused"], new_facts["undetermined"])):
        yield f"{engine} {newer} no longer registers {', '.join(removed)}."


def _capturing_classes(facts: dict) -> set[str]:
    return {name for group in facts["targets"] for name in group["classes"]}
