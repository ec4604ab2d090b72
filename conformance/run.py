"""Run SGLang's and vLLM's own code and llama.cpp's converter on a CPU, and print every disagreement with our verdicts.

    python -m conformance.run [NAME ...]

A name is an engine, a kind of job (drafts, init, families, commands, blocks, block-commands or block-families), or a
single case. The default is everything. The engines' answers for DFlash and DSpark are also stored for the tests.
"""

import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance.block_jobs import BLOCK_JOB_KINDS, STORED_KINDS, store_answers
from conformance.jobs import ENGINES, JOB_KINDS, REAL_TARGETS, run_jobs

ALL_JOB_KINDS = JOB_KINDS | BLOCK_JOB_KINDS


def print_disagreements(engine: str, kind: str, jobs: list[dict], results: list[dict]) -> int:
    """Print each result that differs from our prediction, and return the number of real disagreements."""
    disagreements = undecided = 0
    for job, result in zip(jobs, results, strict=True):
        taps_differ = "taps" in result and job.get("taps") not in (None, result["taps"])
        if job["predicted"] == result["verdict"] and not taps_differ:
            continue
        if "unknown" in (job["predicted"], result["verdict"]) and not taps_differ:
            label = "undecided"
            undecided += 1
        else:
            label = "DISAGREES"
            disagreements += 1
        prediction = f"{job['predicted']} {job.get('taps') or ''}".strip()
        print(f"{label}: {engine}, {job['case']}: we predict {prediction}, and the engine gave {result}")
    print(f"{engine}, {kind}: {len(jobs)} runs, {disagreements} disagree, {undecided} undecided")
    return disagreements


def main(names: list[str]) -> int:
    engines = [engine for engine in ENGINES if engine in names] or ENGINES
    selected = set(names) - set(engines)
    if not REAL_TARGETS and (not selected or "commands" in selected):
        print("Skipping the commands. Set EAGLE3_SPEC_TEST_DATA to the folder with the real targets' configs.")
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-conformance-") as folder:
        scratch = Path(folder)
        # Each engine gets one worker for each kind of job, because a worker prepares what its jobs share.
        batches = defaultdict(list)
        for kind, (build_jobs, cases) in ALL_JOB_KINDS.items():
            for case in cases:
                if selected and not selected & {kind, case}:
                    continue
                for engine, job in build_jobs(case, scratch):
                    if engine in engines:
                        batches[engine, kind].append(job | {"kind": kind})
        if not batches:
            sys.exit(f"No job matches {' '.join(names)}. Name an engine, one of {', '.join(ALL_JOB_KINDS)}, or a case.")
        with ThreadPoolExecutor(len(engines)) as pool:
            runs = {
                (engine, kind): pool.submit(run_jobs, engine, None, jobs, scratch)
                for (engine, kind), jobs in batches.items()
            }
        for (engine, kind), run in runs.items():
            if kind in STORED_KINDS and (not selected or kind in selected):
                store_answers(engine, kind, batches[engine, kind], run.result())
        disagreements = sum(print_disagreements(*key, batches[key], run.result()) for key, run in runs.items())
    return 1 if disagreements else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
