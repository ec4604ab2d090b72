"""Run the generated matrix of drafts in the loader of every release, and store the answers for the tests.

Arguments such as vllm@0.26.0 or sglang name the releases to run, and any others are patterns for the drafts' names.
"""

import json
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from draft_jobs import record_intent
from workers import run_jobs

from eagle3_spec.facts.releases import known_versions, load_release
from testkit.engine_cases import write_target
from testkit.engine_matrix import ENGINES, MATRIX, drafts_for
from testkit.loader_answers import read_answers, write_answers

KNOWN = {engine: known_versions(engine) for engine in ENGINES}


def jobs_for(names: list[str], scratch: Path) -> list[dict]:
    target, jobs = write_target(scratch / "target"), []
    for index, name in enumerate(names):
        draft = MATRIX[name].write(scratch / "drafts" / str(index))
        intent = record_intent(MATRIX[name], scratch, str(index))
        paths = {"draft": str(draft), "target": str(target), "intent": str(intent)}
        jobs.append({"kind": "drafts", "case": name, "command": None} | paths)
    return jobs


def record_tested_releases() -> None:
    """List in releases.json the releases that have a stored result for every draft of their classes."""
    path = HERE.parent / "src/eagle3_spec/facts/releases.json"
    listed = json.loads(path.read_text())
    for engine, versions in KNOWN.items():
        answers = read_answers(engine)
        wanted = {version: drafts_for(engine, load_release(engine, version)) for version in versions}
        listed[engine]["run"] = [
            version for version in versions if all(version in answers.get(name, {}) for name in wanted[version])
        ]
    text = json.dumps(listed, indent=1)
    path.write_text(re.sub(r"\[[^]]*]", lambda found: json.dumps(json.loads(found[0])), text) + "\n")


def main(arguments: list[str]) -> int:
    known = [(engine, version) for engine, versions in KNOWN.items() for version in reversed(versions)]
    named = (release for word in arguments for release in known if word in (release[0], "@".join(release)))
    chosen = list(dict.fromkeys(named)) or known
    patterns = [word for word in arguments if word.partition("@")[0] not in KNOWN]
    names = [name for name in MATRIX if not patterns or any(re.search(pattern, name) for pattern in patterns)]
    broken = 0
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-matrix-") as folder, ThreadPoolExecutor(2) as pool:
        jobs = dict(zip(names, jobs_for(names, Path(folder)), strict=True))

        def run(engine: str, version: str) -> dict[str, dict]:
            wanted = [name for name in drafts_for(engine, load_release(engine, version)) if name in jobs]
            results = run_jobs(engine, version, [jobs[name] for name in wanted], Path(folder))
            return dict(zip(wanted, results, strict=True))

        runs = {pool.submit(run, *release): release for release in chosen}
        for finished in as_completed(runs):
            engine, version = runs[finished]
            if crash := finished.exception():
                print(crash, file=sys.stderr, flush=True)
                broken += 1
                continue
            answers = read_answers(engine)
            for name, result in finished.result().items():
                answers.setdefault(name, {})[version] = result["verdict"]
                print(json.dumps({"release": f"{engine}@{version}", "case": name} | result), flush=True)
                broken += result["verdict"] == "breaks"
            write_answers(engine, {name: answers[name] for name in MATRIX if name in answers})
    record_tested_releases()
    return int(broken > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
