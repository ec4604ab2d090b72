"""Run SGLang's and vLLM's own code and llama.cpp's converter on a CPU, and print every disagreement with our verdicts.

Arguments name what to run: drafts, families, commands or single cases, and engines.
"""

import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

import command_jobs
import draft_jobs
import family_jobs
from workers import run_jobs

KINDS = {"drafts": draft_jobs, "families": family_jobs, "commands": command_jobs}


def compare(engine: str, kind: str, pairs: list) -> int:
    wrong = undecided = 0
    for job, result in pairs:
        taps_differ = "taps" in result and job.get("taps") not in (None, result["taps"])
        if job["ours"] == result["verdict"] and not taps_differ:
            continue
        is_open = "unknown" in (job["ours"], result["verdict"]) and not taps_differ
        wrong, undecided = wrong + (not is_open), undecided + is_open
        ours = f"{job['ours']} {job.get('taps') or ''}".strip()
        print(f"{'undecided' if is_open else 'DISAGREES'}: {engine}, {job['case']}: we say {ours}; {result}")
    print(f"{engine}, {kind}: {len(pairs)} runs, {wrong} disagree, {undecided} undecided")
    return wrong


def main(only: list[str]) -> int:
    engines = [name for name in draft_jobs.ENGINES if name in only] or draft_jobs.ENGINES
    only = [name for name in only if name not in engines]
    chosen = [(kind, name) for kind in KINDS for name in KINDS[kind].NAMES if not only or {kind, name} & {*only}]
    if not chosen:
        sys.exit("Nothing has that name. The commands also need EAGLE3_SPEC_TEST_DATA, for the real targets' configs.")
    if not only and not command_jobs.NAMES:
        print("The commands are not run. They need EAGLE3_SPEC_TEST_DATA.")
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-conformance-") as folder:
        scratch, jobs = Path(folder), defaultdict(list)
        for kind, name in chosen:
            for engine, job in KINDS[kind].jobs_for(name, scratch):
                if engine in engines:
                    jobs[engine, kind].append(job | {"kind": kind})

        def run(engine: str, kind: str) -> list[tuple[dict, dict]]:
            """Each kind of job gets a worker of its own, because a worker prepares what its jobs share."""
            return list(zip(jobs[engine, kind], run_jobs(engine, None, jobs[engine, kind], scratch), strict=True))

        with ThreadPoolExecutor(len(engines)) as pool:
            runs = {key: pool.submit(run, *key) for key in jobs}
        return int(sum(compare(*key, finished.result()) for key, finished in runs.items()) > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
