"""Write the facts about each release that src/eagle3_spec/facts/releases.json lists, from that release's own source.

    python -m derive.run [ENGINE@VERSION ...]

Without arguments, it derives every release. It exits with status 1 if a file in read_by_hand.json has changed.
"""

import json
import multiprocessing
import re
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from derive import features
from derive.configs import config_defaults
from derive.draft_classes import draft_facts, speculators_keys
from derive.llamacpp import llamacpp_choices, llamacpp_classes
from derive.review import changed_sources, dropped_classes
from derive.servers import server_defaults
from derive.targets import sglang_targets, vllm_registry, vllm_targets
from derive.wheels import source_of

FACTS = Path(__file__).resolve().parent.parent / "src/eagle3_spec/facts"


def _common_facts(root: Path, engine: str) -> dict:
    """Return the facts that are derived in the same way for SGLang and vLLM."""
    facts = {"transformers": features.transformers_generation(root), "features": features.features(root / engine)}
    return facts | {"rope_keys": features.rope_keys(root / engine)}


def llamacpp_facts(root: Path) -> dict:
    drafts, targets = llamacpp_classes(root)
    keys = re.findall(r'eagle3_raw_config.get\("(\w+)"', (root / "conversion/llama.py").read_text())
    if '"rms_norm_eps"' in (root / "conversion/base.py").read_text():
        keys.append("rms_norm_eps")
    facts = {"features": [], "draft_classes": drafts, "draft_keys": {"llama": sorted(keys)}}
    return facts | {"choices": llamacpp_choices(root), **target_facts(targets)}


def sglang_facts(root: Path) -> dict:
    targets = sglang_targets(root)
    draft_files = sorted((root / "sglang/srt/models").glob("*_eagle3.py"))
    kinds = {path: kind for path in draft_files if (kind := features.layer_kind(path.stem))}
    entry_classes = {path: re.search(r"^EntryClass = (.*)", path.read_text(), re.MULTILINE)[1] for path in kinds}
    class_names = {path: re.findall(r"\w+", entry) for path, entry in entry_classes.items()}
    traced = draft_facts(root, "sglang", {kinds[path]: (path.stem, class_names[path][0]) for path in kinds})
    if features.sglang_reads_aux_switch(root / "sglang"):
        for keys in traced["draft_keys"].values():
            keys.append("eagle_config.use_aux_hidden_state")
    return {
        **_common_facts(root, "sglang"),
        "draft_classes": {name: kinds[path] for path in kinds for name in class_names[path]},
        **traced,
        "choices": {"attention-backend": features.attention_backends(root / "sglang")},
        "server_defaults": server_defaults(root, sorted(name for name in targets if isinstance(targets[name], dict))),
        **target_facts(targets),
    }


def vllm_facts(root: Path) -> dict:
    package = root / "vllm"
    registry = vllm_registry(root, "_SPECULATIVE_DECODING_MODELS")
    modules = {
        name: module for name, (module, _) in registry.items() if "Eagle3" in name and features.layer_kind(module)
    }
    classes = {features.layer_kind(module): registry[name] for name, module in modules.items()}
    paths = {kind: package / f"model_executor/models/{module}.py" for kind, (module, _) in classes.items()}
    traced = draft_facts(root, "vllm", classes)
    traced["draft_keys"]["speculators"] = speculators_keys(root)
    return {
        **_common_facts(root, "vllm"),
        "draft_classes": {name: features.layer_kind(module) for name, module in modules.items()},
        **traced,
        "loaders": {kind: features.loader_features(path) for kind, path in paths.items()},
        "model_types": features.allowed_model_types(package),
        **target_facts(vllm_targets(root)),
    }


def target_facts(targets: dict) -> dict:
    """Group the target classes that capture in the same way, and list the refused and the undetermined classes."""
    groups = defaultdict(list)
    for name in sorted(filter(targets.get, targets)):
        groups[json.dumps(targets[name])].append(name)
    refused = groups.pop('"refused"')
    capturing = [json.loads(key) | {"classes": names} for key, names in groups.items()]
    return {
        "targets": capturing,
        "refused": refused,
        "undetermined": sorted(name for name in targets if not targets[name]),
    }


_DERIVERS = {"sglang": sglang_facts, "vllm": vllm_facts, "llama.cpp": llamacpp_facts}


def write_release(name: str) -> None:
    """Derive and write the facts for one ENGINE@VERSION."""
    engine, version = name.split("@")
    root = source_of(engine, version)
    facts = _DERIVERS[engine](root)
    write_facts(FACTS / engine / f"{version}.json", facts)
    class_count = sum(len(group["classes"]) for group in facts["targets"])
    print(f"{name}: {class_count} target classes capture states", flush=True)


def write_facts(path: Path, facts: dict) -> None:
    """Write JSON with one line for each second-level entry, so that the diff between two releases is readable."""

    def block(value) -> str:
        if isinstance(value, dict):
            lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in value.items()]
            opening, closing = "{}"
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            lines = [json.dumps(entry) for entry in value]
            opening, closing = "[]"
        else:
            return json.dumps(value)
        return opening + ",".join(f"\n  {line}" for line in lines) + "\n " + closing

    path.parent.mkdir(exist_ok=True)
    path.write_text("{" + ",".join(f'\n "{key}": {block(value)}' for key, value in facts.items()) + "\n}\n")


def main(names: list[str]) -> int:
    listed = json.loads((FACTS / "releases.json").read_text())
    releases = {engine: listed[engine]["known"] for engine in _DERIVERS}
    known = [f"{engine}@{version}" for engine, versions in releases.items() for version in versions]
    if unlisted := set(names) - set(known):
        sys.exit(f"Add {', '.join(sorted(unlisted))} to releases.json first.")
    selected = names or known
    # Each release gets a new process, because the sandbox leaves the release's modules in sys.modules.
    with multiprocessing.Pool(maxtasksperchild=1) as pool:
        pool.map(write_release, selected, chunksize=1)
    for engine, versions in releases.items():
        for older, newer in pairwise(versions):
            if f"{engine}@{newer}" in selected:
                for message in dropped_classes(FACTS / engine, older, newer):
                    print(message)
    newest = {engine: versions[-1] for engine, versions in releases.items()}
    defaults = config_defaults(source_of("sglang", newest["sglang"]), source_of("vllm", newest["vllm"]))
    write_facts(FACTS / "transformers.json", defaults)
    if changed := list(changed_sources(newest)):
        print(*changed, "Then put the new hashes into derive/read_by_hand.json.", sep="\n")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
