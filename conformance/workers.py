"""Give a list of jobs to the worker of one release, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import releases
from offline import OFFLINE

HERE = Path(__file__).resolve().parent


def run_jobs(engine: str, version: str | None, jobs: list[dict], scratch: Path) -> list[dict]:
    """Only an older release of SGLang or vLLM needs a version. The newest one is installed."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "jobs.json").write_text(json.dumps(jobs))
    variables = dict.fromkeys(("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TMPDIR"), str(folder))
    if version in releases.KNOWN.get(engine, [])[:-1]:
        variables |= {"PYTHONPATH": releases.python_path(engine, version), "OLDER_RELEASE": version}
    command = [sys.executable, HERE / f"with_{engine.replace('.', '')}.py", folder / "jobs.json"]
    with (folder / "log").open("w") as log:
        status = subprocess.call(command, env=os.environ | OFFLINE | variables, stdout=log, stderr=log, cwd=folder)
    if status:
        sys.exit(f"The worker of {engine} {version or ''} crashed:\n{(folder / 'log').read_text()[-4000:]}")
    return json.loads((folder / "jobs.results").read_text())
