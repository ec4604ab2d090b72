"""Write the facts about the DFlash and DSpark classes of the newest SGLang and vLLM.

    python -m conformance.block_facts

The config keys are traced while the real engine loads and runs a draft. The class names come from the engine's
registry, and the way in which each of SGLang's targets captures hidden states comes from derive/targets.py.
"""

import multiprocessing
import tempfile
from pathlib import Path

from conformance.block_jobs import base_job
from conformance.jobs import run_jobs
from derive.run import FACTS, target_facts, write_facts
from derive.targets import sglang_block_targets
from derive.wheels import source_of
from eagle3_spec.algorithms.dflash import identity
from eagle3_spec.engines import DEFAULT_ENGINES
from eagle3_spec.facts.releases import known_versions
from testkit.block_commands import simplest_command
from testkit.block_drafts import HEADS, BlockDraft, sliding_window

_SETTINGS = {"attention_bias": True, "layer_types": ["sliding_attention", "full_attention"], **sliding_window(8)}
_DRAFTS = {
    "dflash": BlockDraft.of("specforge-dflash", _SETTINGS),
    "dspark": BlockDraft.of("specforge-dspark", _SETTINGS | HEADS),
}
_CLASSES = (
    *(identity.DFLASH_CLASS, identity.DSPARK_CLASS, identity.DEEPSPEC_CLASS, identity.TRANSFORMERS_CLASS),
    *("DFlashSpeculator", "DSparkSpeculator"),
)
_BIASED_MODULES = ["k_proj", "o_proj", "q_proj", "v_proj"]


def draft_facts(engine: str, scratch: Path) -> dict:
    """Run a draft with attention biases under each class name and method. A class counts if its logits are right."""
    jobs = {}
    for method, draft in _DRAFTS.items():
        for name in _CLASSES:
            job = base_job(name, draft, draft.edited({"architectures": [name]}), scratch)
            command = simplest_command(engine, method, 6 - (method == "dflash"), job["draft"], job["target"])
            jobs[name, method] = job | {"kind": "block-keys", "command": command}
    results = dict(zip(jobs, run_jobs(engine, None, list(jobs.values()), scratch), strict=True))
    working = {key: result["keys"] for key, result in results.items() if result["verdict"] == "ok"}
    if missing := _DRAFTS.keys() - {method for _, method in working}:
        errors = {result.get("error") for (_, method), result in results.items() if method in missing}
        raise RuntimeError(f"{engine} ran no draft correctly with {missing}: {errors}")
    keys = {
        method: {key for (_, used), read in working.items() if used == method for key in read} for method in _DRAFTS
    }
    return {
        "draft_classes": dict(list(working)),
        "draft_keys": {method: sorted(key for key in read if not key.startswith("_")) for method, read in keys.items()},
        "biases": {method: {"attention_bias": _BIASED_MODULES} for method in _DRAFTS},
    }


def main() -> None:
    for engine in DEFAULT_ENGINES:
        version = known_versions(engine)[-1]
        with tempfile.TemporaryDirectory(prefix="eagle3-spec-facts-") as scratch:
            facts = draft_facts(engine, Path(scratch))
        if engine == "sglang":  # vLLM captures the states for these drafts in the same way as for EAGLE-3
            with multiprocessing.Pool(1) as pool:  # the sandbox leaves the release's modules in sys.modules
                facts |= target_facts(pool.apply(sglang_block_targets, [source_of(engine, version)]))
        write_facts(FACTS / engine / f"{version}-dflash.json", facts)


if __name__ == "__main__":
    main()
