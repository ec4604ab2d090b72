"""Run the generated matrix of drafts in the loader of every release, and store the answers for the tests.

    python -m conformance.matrix [RELEASE ...] [PATTERN ...]

A release is written as vllm@0.26.0, or as sglang for all releases of that engine. Any other argument is a regular
expression that selects drafts by name. The default is every draft in every release.
"""

import json
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from conformance.jobs import run_jobs, write_reference
from conformance.releases import RELEASES_FILE
from eagle3_spec.facts.releases import known_versions, load_release
from testkit.engine_cases import write_target
from testkit.engine_matrix import ENGINES, MATRIX, drafts_for
from testkit.loader_answers import read_answers, write_answers


def build_jobs(names: list[str], scratch: Path) -> dict[str, dict]:
    """Write the named drafts of the matrix, and return the job for each name."""
    target = write_target(scratch / "target")
    jobs = {}
    for index, name in enumerate(names):
        draft = MATRIX[name].write(scratch / "drafts" / str(index))
        reference = write_reference(MATRIX[name], scratch, str(index))
        paths = {"draft": str(draft), "target": str(target), "reference": str(reference)}
        jobs[name] = {"kind": "drafts", "case": name, "command": None} | paths
    return jobs


def run_release(engine: str, version: str, jobs: dict[str, dict], scratch: Path) -> dict[str, dict]:
    """Run the jobs whose draft class this release has, and return the result for each name."""
    names = [name for name in drafts_for(engine, load_release(engine, version)) if name in jobs]
    results = run_jobs(engine, version, [jobs[name] for name in names], scratch)
    return dict(zip(names, results, strict=True))


def store_results(engine: str, version: str, results: dict[str, dict]) -> None:
    """Print one release's results, and add them to the stored answers."""
    answers = read_answers(engine)
    for name, result in results.items():
        answers.setdefault(name, {})[version] = result["verdict"]
        print(json.dumps({"release": f"{engine}@{version}", "case": name} | result), flush=True)
    write_answers(engine, {name: answers[name] for name in MATRIX if name in answers})


def record_tested_releases() -> None:
    """List under "run" in releases.json each release that has a stored answer for all of its drafts."""
    listed = json.loads(RELEASES_FILE.read_text())
    for engine in ENGINES:
        answers = read_answers(engine)
        listed[engine]["run"] = [
            version
            for version in known_versions(engine)
            if all(version in answers.get(name, {}) for name in drafts_for(engine, load_release(engine, version)))
        ]
    # Keep each list of versions on one line.
    text = re.sub(r"\[[^]]*]", lambda match: json.dumps(json.loads(match[0])), json.dumps(listed, indent=1))
    RELEASES_FILE.write_text(text + "\n")


def main(arguments: list[str]) -> int:
    known = [(engine, version) for engine in ENGINES for version in reversed(known_versions(engine))]
    named = [release for word in arguments for release in known if word in (release[0], "@".join(release))]
    patterns = [word for word in arguments if word.partition("@")[0] not in ENGINES]
    names = [name for name in MATRIX if not patterns or any(re.search(pattern, name) for pattern in patterns)]
    status = 0
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-matrix-") as folder, ThreadPoolExecutor(2) as pool:
        scratch = Path(folder)
        jobs = build_jobs(names, scratch)
        runs = {pool.submit(run_release, *release, jobs, scratch): release for release in dict.fromkeys(named or known)}
        for run in as_completed(runs):
            if crash := run.exception():
                print(crash, file=sys.stderr, flush=True)
                status = 1
                continue
            store_results(*runs[run], run.result())
            if any(result["verdict"] == "breaks" for result in run.result().values()):
                status = 1
    record_tested_releases()
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
