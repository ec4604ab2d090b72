"""Run SGLang's and vLLM's own config and loader code on a CPU, and print every disagreement with our verdicts.

Each case is tried as it is, as `launch` would start it, and as `fix` rewrites it. Arguments name cases to run.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

import torch
from engine_cases import CASES, EMBEDDING, HEAD, TARGET_TABLES, write_target
from inputs import TOKENS, states

from eagle3_spec import validate_checkpoint
from eagle3_spec.cli import main as eagle3_spec
from eagle3_spec.runtime import load_draft
from eagle3_spec.runtime.attention import Cache

ENGINES = ("sglang", "vllm")
OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("HOST_IP", "VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    **{"GLOO_SOCKET_IFNAME": "lo", "VLLM_TARGET_DEVICE": "cpu", "SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1"},
}


def record_intent(case, scratch: Path, name: str) -> Path:
    """What the sound draft computes in float32, by the model that the tests hold against the trainers."""
    model = load_draft(case.sound(scratch / "sound" / name).save())
    table = model.embed_tokens.weight if model.embed_tokens else TARGET_TABLES[f"model.{EMBEDDING}"].float()
    normed, carried = model.step(table[TOKENS][None], model.fuse(states(case.taps).float()[None]), Cache())
    logits = model.logits(normed, None if model.lm_head else TARGET_TABLES[HEAD].float())[0]
    path = scratch / "sound" / f"{name}.pt"
    torch.save(
        {"logits": logits, "carried": carried[0], "tokens": model.target_ids(torch.arange(logits.shape[1]))}, path
    )
    return path


def quietly(*arguments) -> str | None:
    """The command's output, or None if it refuses."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        status = eagle3_spec([*map(str, arguments)])
    return None if status else out.getvalue()


def jobs_for(name: str, scratch: Path, target: Path):
    """Each engine with a job: a folder, flags, and what we say will happen."""
    draft, intent = CASES[name].write(scratch / "cases" / name), str(record_intent(CASES[name], scratch, name))
    verdicts = validate_checkpoint(draft, target=target).engines
    for engine in ENGINES:
        job = {"case": name, "draft": str(draft), "intent": intent, "command": None, "ours": verdicts[engine].verdict}
        yield engine, job | {"taps": verdicts[engine].taps}
        flags = ("--target", target, "--engine", engine)
        if verdicts[engine].flags_mend and (command := quietly("launch", draft, *flags)):
            yield engine, job | {"case": f"{name}, launched", "command": command, "ours": "ok"}
        for label, named in (("both", ENGINES), (engine, (engine,))):
            fixed = scratch / "fixed" / label / name
            if fixed.exists() or quietly("fix", draft, fixed, "--target", target, "--engine", ",".join(named)):
                command = quietly("launch", fixed, *flags)
                yield (
                    engine,
                    job | {"case": f"{name}, fixed for {label}", "draft": str(fixed), "command": command, "ours": "ok"},
                )
                break


def start(engine: str, jobs: list, scratch: Path, target: Path) -> subprocess.Popen:
    (scratch / f"{engine}.json").write_text(json.dumps({"target": str(target), "jobs": jobs}))
    caches = dict.fromkeys(("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TMPDIR"), str(scratch))
    with (scratch / f"{engine}.log").open("w") as log:
        command = [sys.executable, HERE / f"with_{engine}.py", scratch / f"{engine}.json"]
        return subprocess.Popen(command, env=os.environ | OFFLINE | caches, stdout=log, stderr=log, cwd=scratch)


def compare(engine: str, jobs: list, results: list) -> int:
    wrong = undecided = 0
    for job, result in zip(jobs, results, strict=True):
        taps_differ = result["verdict"] != "fails" and job.get("taps") not in (None, result["taps"])
        if job["ours"] == result["verdict"] and not taps_differ:
            continue
        is_open = job["ours"] == "unknown" and not taps_differ
        wrong, undecided = wrong + (not is_open), undecided + is_open
        print(f"{'undecided' if is_open else 'DISAGREES'}: {engine}, {job['case']}: we say {job['ours']}; {result}")
    fixed = sum("fixed" in job["case"] for job in jobs)
    print(f"{engine}: {len(jobs)} runs, {fixed} of them on the output of fix: {wrong} disagree, {undecided} undecided")
    return wrong


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-conformance-") as folder:
        scratch = Path(folder)
        target = write_target(scratch / "target")
        pairs = [pair for name in sys.argv[1:] or CASES for pair in jobs_for(name, scratch, target)]
        jobs = {engine: [job for owner, job in pairs if owner == engine] for engine in ENGINES}
        processes = {engine: start(engine, jobs[engine], scratch, target) for engine in ENGINES}
        if crashed := [engine for engine, process in processes.items() if process.wait()]:
            sys.exit((scratch / f"{crashed[0]}.log").read_text()[-4000:])
        results = {engine: json.loads((scratch / f"{engine}.results").read_text()) for engine in ENGINES}
        return int(sum([compare(engine, jobs[engine], results[engine]) for engine in ENGINES]) > 0)


if __name__ == "__main__":
    sys.exit(main())
