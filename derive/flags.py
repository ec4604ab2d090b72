"""Write the files in src/eagle3_spec/facts/parsers/, which list the flags that each known release accepts.

Run this in the conformance environment:

    PYTHONPATH=src python -m derive.flags [ENGINE@VERSION ...]

It runs the argument parser of each release that is named or is not in the files yet. Each takes about 15 seconds.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import groupby
from pathlib import Path

from conformance import offline, releases
from derive import flag_sources
from derive.wheels import source_of
from eagle3_spec.facts.parsers import FOLDER, stored_lists
from eagle3_spec.facts.releases import known_versions

ROOT = Path(__file__).resolve().parent.parent
# These lists are quick to read from the source, so they are derived again on every run.
_LISTS_FROM_SOURCE = ("source-behaviours", "backends", "cache-types", "v2-targets", "stored-quantisations")


def ask_parser(engine: str, version: str, *lines: Path):
    """Run conformance.parsers on a release and return its JSON output. `lines` is a file of argument lists to parse."""
    python_path = os.pathsep.join([releases.python_path(engine, version), str(ROOT)])
    environment = os.environ | offline.OFFLINE | {"PYTHONPATH": python_path}
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        command = [sys.executable, "-m", "conformance.parsers", engine, output, *lines]
        result = subprocess.run(command, env=environment, cwd=scratch, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"The parser of {engine} {version} failed:\n{result.stderr[-3000:]}")
        return json.loads(output.read_text())


def _parser_lists(engine: str, version: str) -> dict[str, list]:
    """Run a release's parser. Give each flag's choices and keys their own lists, because they change more often."""
    lists = ask_parser(engine, version)
    for flag in lists["flags"]:
        lists |= {flag["names"][0]: flag.pop("choices", []), f"{flag['names'][0]} keys": flag.pop("keys", [])}
    return lists


def _release_lists(engine: str, version: str, rerun: list[str]) -> dict[str, list]:
    """Return all the lists of one release. `rerun` names the releases whose parser must run even if it has before."""
    root = source_of(engine, version)
    if engine == "llama.cpp":
        return {
            "flags": flag_sources.llama_server_flags(root),
            "speculative-types": flag_sources.llama_speculative_types(root),
            "converter-flags": flag_sources.llama_converter_flags(root),
        }
    lists = {name: items for name, items in stored_lists(engine, version).items() if name not in _LISTS_FROM_SOURCE}
    if not lists or f"{engine}@{version}" in rerun:
        lists = _parser_lists(engine, version)
    lists["source-behaviours"] = flag_sources.behaviours(root / engine)
    if engine == "vllm":
        lists["cache-types"] = flag_sources.vllm_cache_types(root / engine)
        lists["v2-targets"] = flag_sources.vllm_v2_targets(root / engine)
        return lists | {"backends": flag_sources.vllm_backends(root / engine)}
    return lists | {"stored-quantisations": flag_sources.sglang_stored_quantisations(root / engine)}


def _ranges(versions: list[str], selected: set[str]) -> str:
    """Format the `selected` releases as ranges, such as "1..3 5..". A range that includes the newest has no end."""
    runs = [list(run) for is_selected, run in groupby(versions, selected.__contains__) if is_selected]
    return " ".join(f"{run[0]}..{'' if run[-1] == versions[-1] else run[-1]}" for run in runs)


def write(engine: str, rerun: list[str]) -> None:
    """Write one engine's file, with each item grouped under the ranges of releases that have it."""
    versions = known_versions(engine)
    versions_by_item = defaultdict(set)
    for version in versions:
        for name, items in _release_lists(engine, version, rerun).items():
            for item in items:
                versions_by_item[name, json.dumps(item, sort_keys=True)].add(version)
    grouped = defaultdict(lambda: defaultdict(list))
    for (name, item), item_versions in sorted(versions_by_item.items()):
        grouped[name][_ranges(versions, item_versions)].append(item)
    parts = [f' "releases": {json.dumps(versions)}']
    for name, groups in grouped.items():
        # Write one object on each line, but put plain values together on one line.
        separator = ",\n   " if next(iter(groups.values()))[0].startswith("{") else ", "
        rows = (f'  "{ranges}": [{separator.join(items)}]' for ranges, items in sorted(groups.items()))
        parts.append(f' "{name}": {{\n' + ",\n".join(rows) + "\n }")
    (FOLDER / f"{engine}.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    for name in ("vllm", "sglang", "llama.cpp"):
        write(name, sys.argv[1:])
