"""Write src/eagle3_spec/facts/parsers/: the flags that each known release takes. It needs the conformance environment.

    python derive/flags.py [ENGINE@VERSION ...]

It runs the parser of each release that is named or is not in the files yet, which takes about 15 seconds for each.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "conformance"), str(ROOT / "src")]

import flag_sources
import offline
import releases
from wheels import source_of

from eagle3_spec.facts.parsers import FOLDER, stored_lists
from eagle3_spec.facts.releases import known_versions

_FROM_SOURCE = ("source-behaviours", "backends", "cache-types", "v2-targets", "stored-quantisations")


def ask_parser(engine: str, version: str, *lines: Path):
    """Run conformance/parsers.py on a release, and return what it writes."""
    environment = os.environ | offline.OFFLINE | {"PYTHONPATH": releases.python_path(engine, version)}
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, ROOT / "conformance/parsers.py", engine, output := Path(scratch, "output"), *lines]
        result = subprocess.run(command, env=environment, cwd=scratch, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"The parser of {engine} {version} did not run:\n{result.stderr[-3000:]}")
        return json.loads(output.read_text())


def _parser_lists(engine: str, version: str) -> dict[str, list]:
    """A flag's choices and keys change more often than the flag does, so they get lists of their own."""
    lists = ask_parser(engine, version)
    for flag in lists["flags"]:
        lists |= {flag["names"][0]: flag.pop("choices", []), f"{flag['names'][0]} keys": flag.pop("keys", [])}
    return lists


def _lists(engine: str, version: str, named: list[str]) -> dict[str, list]:
    root = source_of(engine, version)
    if engine == "llama.cpp":
        return {
            "flags": flag_sources.llama_server_flags(root),
            "speculative-types": flag_sources.llama_speculative_types(root),
            "converter-flags": flag_sources.llama_converter_flags(root),
        }
    lists = {name: items for name, items in stored_lists(engine, version).items() if name not in _FROM_SOURCE}
    if not lists or f"{engine}@{version}" in named:
        lists = _parser_lists(engine, version)
    lists["source-behaviours"] = flag_sources.behaviours(root / engine)
    if engine == "vllm":
        lists["cache-types"] = flag_sources.vllm_cache_types(root / engine)
        lists["v2-targets"] = flag_sources.vllm_v2_targets(root / engine)
        return lists | {"backends": flag_sources.vllm_backends(root / engine)}
    return lists | {"stored-quantisations": flag_sources.sglang_stored_quantisations(root / engine)}


def _ranges(versions: list[str], having: set[str]) -> str:
    """The runs of releases in `having`, such as "1..3 5..". A run that includes the newest release has no end."""
    runs = [list(run) for has, run in groupby(versions, having.__contains__) if has]
    return " ".join(f"{run[0]}..{'' if run[-1] == versions[-1] else run[-1]}" for run in runs)


def write(engine: str, named: list[str]) -> None:
    versions, having = known_versions(engine), defaultdict(set)
    for version in versions:
        for name, items in _lists(engine, version, named).items():
            for item in items:
                having[name, json.dumps(item, sort_keys=True)].add(version)
    grouped = defaultdict(lambda: defaultdict(list))
    for (name, item), found in sorted(having.items()):
        grouped[name][_ranges(versions, found)].append(item)
    parts = [f' "releases": {json.dumps(versions)}']
    for name, groups in grouped.items():
        comma = ",\n   " if next(iter(groups.values()))[0].startswith("{") else ", "
        rows = (f'  "{ranges}": [{comma.join(items)}]' for ranges, items in sorted(groups.items()))
        parts.append(f' "{name}": {{\n' + ",\n".join(rows) + "\n }")
    (FOLDER / f"{engine}.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    for name in ("vllm", "sglang", "llama.cpp"):
        write(name, sys.argv[1:])
