"""Write the facts on each release in src/eagle3_spec/facts/releases.json, from that release's own package.

Arguments of the form ENGINE@VERSION name the releases to do. It exits 1 if a file that was read by hand has changed.
"""

import hashlib
import json
import multiprocessing
import re
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import features
from configs import config_defaults
from draft_classes import draft_facts, speculators_keys
from dropouts import dropped_classes
from llamacpp import llamacpp_choices, llamacpp_classes
from servers import server_defaults
from targets import sglang_targets, vllm_registry, vllm_targets
from wheels import source_of

HERE = Path(__file__).resolve().parent
FACTS = HERE.parent / "src/eagle3_spec/facts"


def _python_facts(root: Path, engine: str) -> dict:
    facts = {"transformers": features.transformers_generation(root), "features": features.features(root / engine)}
    return facts | {"rope_keys": features.rope_keys(root / engine)}


def llamacpp_facts(root: Path) -> dict:
    drafts, targets = llamacpp_classes(root)
    keys = re.findall(r'eagle3_raw_config.get\("(\w+)"', (root / "conversion/llama.py").read_text())
    keys += ["rms_norm_eps"] if '"rms_norm_eps"' in (root / "conversion/base.py").read_text() else []
    facts = {"features": [], "draft_classes": drafts, "draft_keys": {"llama": sorted(keys)}}
    return facts | {"choices": llamacpp_choices(root), **_grouped(targets)}


def sglang_facts(root: Path) -> dict:
    targets, drafts = sglang_targets(root), sorted((root / "sglang/srt/models").glob("*_eagle3.py"))
    kinds = {path: kind for path in drafts if (kind := features.layer_kind(path.stem))}
    entries = {path: re.search(r"^EntryClass = (.*)", path.read_text(), re.MULTILINE)[1] for path in kinds}
    names = {path: re.findall(r"\w+", entry) for path, entry in entries.items()}
    traced = draft_facts(root, "sglang", {kinds[path]: (path.stem, names[path][0]) for path in kinds})
    for keys in traced["draft_keys"].values() if features.sglang_reads_aux_switch(root / "sglang") else ():
        keys.append("eagle_config.use_aux_hidden_state")
    return {
        **_python_facts(root, "sglang"),
        "draft_classes": {name: kinds[path] for path in kinds for name in names[path]},
        **traced,
        "choices": {"attention-backend": features.attention_backends(root / "sglang")},
        "server_defaults": server_defaults(root, sorted(name for name in targets if isinstance(targets[name], dict))),
        **_grouped(targets),
    }


def vllm_facts(root: Path) -> dict:
    package, registry = root / "vllm", vllm_registry(root, "_SPECULATIVE_DECODING_MODELS")
    modules = {
        name: module for name, (module, _) in registry.items() if "Eagle3" in name and features.layer_kind(module)
    }
    classes = {features.layer_kind(module): registry[name] for name, module in modules.items()}
    paths = {kind: package / f"model_executor/models/{module}.py" for kind, (module, _) in classes.items()}
    traced = draft_facts(root, "vllm", classes)
    traced["draft_keys"]["speculators"] = speculators_keys(root)
    return {
        **_python_facts(root, "vllm"),
        "draft_classes": {name: features.layer_kind(module) for name, module in modules.items()},
        **traced,
        "loaders": {kind: features.loader_features(path) for kind, path in paths.items()},
        "model_types": features.allowed_model_types(package),
        **_grouped(vllm_targets(root)),
    }


def _grouped(targets: dict) -> dict:
    """Classes that capture alike share an entry. Those on which the run decided nothing are undetermined."""
    groups = defaultdict(list)
    for name in sorted(filter(targets.get, targets)):
        groups[json.dumps(targets[name])].append(name)
    refused = groups.pop('"refused"')
    capturing = [json.loads(key) | {"classes": names} for key, names in groups.items()]
    return {"targets": capturing, "refused": refused, "undetermined": sorted(n for n in targets if not targets[n])}


DERIVERS = {"sglang": sglang_facts, "vllm": vllm_facts, "llama.cpp": llamacpp_facts}


def write_release(name: str) -> None:
    engine, version = name.split("@")
    root = source_of(engine, version)
    facts = DERIVERS[engine](root)
    _write(FACTS / engine / f"{version}.json", facts)
    print(
        f"{name}: {sum(len(group['classes']) for group in facts['targets'])} target classes capture states", flush=True
    )


def _write(path: Path, facts: dict) -> None:
    """One line for each entry on the second level, so that a diff of two releases can be read."""

    def block(value) -> str:
        if isinstance(value, dict):
            lines, ends = [f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()], "{}"
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            lines, ends = map(json.dumps, value), "[]"
        else:
            return json.dumps(value)
        return ends[0] + ",".join(f"\n  {line}" for line in lines) + "\n " + ends[1]

    path.parent.mkdir(exist_ok=True)
    path.write_text("{" + ",".join(f'\n "{key}": {block(value)}' for key, value in facts.items()) + "\n}\n")


def changed_sources(newest: dict[str, str]) -> list[str]:
    """The files behind the hand-written readers that differ in the newest releases from when they were read."""
    changed = []
    for reader, hashes in json.loads((HERE / "read_by_hand.json").read_text()).items():
        for name, known in hashes.items():
            engine = name.partition("/")[0]
            path = source_of(engine, newest[engine]) / name.removeprefix("llama.cpp/")
            now = hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.exists() else "missing"
            changed += [f"{name} is now {now}: read it again for {reader}."] if now != known else []
    return changed


def main(names: list[str]) -> int:
    listed = json.loads((FACTS / "releases.json").read_text())
    releases = {engine: listed[engine]["known"] for engine in DERIVERS}
    known = [f"{engine}@{version}" for engine, versions in releases.items() for version in versions]
    if strays := set(names) - set(known):
        sys.exit(f"Add {', '.join(sorted(strays))} to releases.json first.")
    with multiprocessing.Pool(maxtasksperchild=1) as pool:  # a release's modules stay in its own process
        pool.map(write_release, names or known, chunksize=1)
    for engine, versions in releases.items():
        for pair in (pair for pair in pairwise(versions) if f"{engine}@{pair[1]}" in (names or known)):
            for sentence in dropped_classes(FACTS / engine, pair):
                print(sentence)
    newest = {engine: versions[-1] for engine, versions in releases.items()}
    _write(
        FACTS / "transformers.json", config_defaults(*(source_of(name, newest[name]) for name in ("sglang", "vllm")))
    )
    if changed := changed_sources(newest):
        print(*changed, "Then put the new hashes into derive/read_by_hand.json.", sep="\n")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
