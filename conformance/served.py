"""Serve a trained draft with a real engine, and compare the result with our verdict and with the probe.

    python -m conformance.served ENGINE PROGRAMS DRAFT [CASE ...]

ENGINE is sglang, vllm or llama.cpp. PROGRAMS is the bin folder of the environment that has the engine.
DRAFT is a valid draft for SmolLM2-135M-Instruct: an EAGLE-3 draft that sets none of the norm options, or a DFlash or
DSpark draft with a standard config. Only vLLM serves the last two on a CPU.
Each CASE serves a copy of the draft that is unchanged, damaged, or damaged and then fixed. The default is all cases.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from conformance.servers import Answer, serve_llama_cpp, serve_sglang, serve_vllm
from eagle3_spec import InvalidCheckpointError, fix_checkpoint, launch_command, probe_checkpoint, validate_checkpoint

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (resources.files("eagle3_spec.commands.probe") / "prompts.txt").read_text("utf-8").splitlines()[:12]
SERVERS = {"sglang": serve_sglang, "vllm": serve_vllm, "llama.cpp": serve_llama_cpp}
# llama.cpp does not compute in float32, and drafts no token past the end of an answer. So its accept length only has to
# be this close to the probe's. The other engines must give the same counts as the probe.
LLAMA_CPP_TOLERANCE = 0.03


@dataclass(frozen=True)
class Case:
    """The changes that make one copy of the draft."""

    config: dict = field(default_factory=dict)
    change_d2t: Callable | None = None
    run_fix: bool = False
    settings: dict | None = None
    """Values for `fix --set`. Like `taps`, they are written under every key that the config has for them."""
    taps: tuple[int, ...] | None = None
    draft_tokens: int | None = None
    quantised: bool = False
    """Whether to convert the draft to Q8_0. Only llama.cpp runs such a case."""


def absolute_ids(d2t):
    return d2t + d2t.new_tensor(range(len(d2t)))


IDS = "eagle_aux_hidden_state_layer_ids"
OTHER_IDS = {"eagle_config": {IDS: [4, 9, 19]}}
OTHER_ROPE = {"rope_theta": 100.0, "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}
LINEAR_ROPE = {"rope_parameters": {"rope_theta": 100000.0, "rope_type": "linear", "factor": 4.0}}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention"]}
CASES = {
    "as trained": Case(),
    "in Q8_0": Case(quantised=True),
    "other ids in `eagle_config`": Case(OTHER_IDS),
    "the same after `fix`": Case(OTHER_IDS, run_fix=True),
    "other top-level ids": Case({"eagle_config": {}, IDS: [1, 14, 26]}),
    "top-level ids in reverse": Case({"eagle_config": {}, IDS: [27, 15, 2]}),
    "`norm_before_residual` flipped": Case({"norm_before_residual": True}),
    "`norm_output` flipped": Case({"norm_output": True}),
    "`rope_theta` 100": Case(OTHER_ROPE),
    "linear RoPE scaling": Case(LINEAR_ROPE),
    "a sliding window of 4": Case(WINDOW),
    "`d2t` zeroed": Case(change_d2t=lambda d2t: d2t * 0),
    "`d2t` absolute": Case(change_d2t=absolute_ids),
    "`d2t` absolute, after `fix`": Case(change_d2t=absolute_ids, run_fix=True),
}
BLOCK_CASES = {
    "as trained": Case(),
    "2 draft tokens": Case(draft_tokens=2),
    "another mask token": Case(settings={"mask_token_id": 1000}),
    "other taps": Case(taps=(3, 8, 12, 18, 25)),
    "`rope_theta` 100": Case(OTHER_ROPE),
}


def write_copy(draft: Path, target: str, folder: Path, case: Case) -> Path:
    """Write the case's copy of the draft, and return the folder to serve."""
    folder.mkdir(exist_ok=True)
    config = json.loads((draft / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | case.config))
    tensors = load_file(draft / "model.safetensors")
    if case.change_d2t:
        tensors["d2t"] = case.change_d2t(tensors["d2t"])
    save_file(tensors, folder / "model.safetensors")
    if not (case.run_fix or case.settings or case.taps):
        return folder
    fixed = folder.with_suffix(".fixed")
    fix_checkpoint(folder, fixed, target, taps=case.taps, settings=case.settings)
    return fixed


def probe_on_answers(engine: str, draft: Path, target: str, answers: list[Answer], steps: int | None):
    """Run the probe on the server's answers. Return None if the probe rejects the draft because of an error."""
    records = ({"token_ids": answer.prompt + answer.output, "prompt_length": len(answer.prompt)} for answer in answers)
    prompts = draft.with_suffix(".jsonl")
    prompts.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    try:
        return probe_checkpoint(draft, target, prompts=prompts, steps=steps, engine=engine, device="cpu")
    except InvalidCheckpointError:
        return None


def compare(
    engine: str, draft: Path, target: str, command: str, programs: Path, steps: int | None
) -> tuple[list[str], bool]:
    """Return the table cells for our verdict, the server and the probe, and whether the three agree."""
    options = {"engines": [engine]} if engine == "llama.cpp" else {"command": command}
    verdict = validate_checkpoint(draft, target=target, **options).engines[engine].verdict
    log = draft.with_suffix(".log")
    try:
        answers = SERVERS[engine](command, PROMPTS, programs, log)
    except OSError:
        if verdict != "fails":
            print(log.read_text()[-4000:], end="", file=sys.stderr)
        return [verdict, "crashes", "not run"], verdict == "fails"
    accepted = sum(answer.accepted for answer in answers)
    rounds = sum(answer.rounds for answer in answers)
    accept_length = 1 + accepted / rounds
    served = f"{accept_length:.2f} ({accepted} / {rounds})"
    # For llama.cpp, probe the GGUF that the server ran.
    served_file = next(draft.parent.glob(f"{draft.name}-eagle3.gguf"), draft)
    report = probe_on_answers(engine, served_file, target, answers, steps)
    if report is None:
        return [verdict, served, "refuses"], verdict == "degrades"
    if engine == "llama.cpp":
        agrees = abs(report.accept_length - accept_length) <= LLAMA_CPP_TOLERANCE
    else:
        agrees = (report.accepted, report.rounds) == (accepted, rounds)
    predicted = f"{report.accept_length:.2f} ({report.accepted} / {report.rounds})"
    return [verdict, served, predicted], agrees and verdict != "fails"


def download_target() -> str:
    return snapshot_download(TARGET, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")


def main(engine: str, programs: str, draft: str, *names: str) -> int:
    if not Path(draft, "model.safetensors").exists():
        sys.exit(f"There is no draft in {draft}. Train one with scripts/train_draft.py, and pass it as DRAFT=folder.")
    target = download_target()
    cases = CASES if validate_checkpoint(draft, depth="structure").algorithm == "eagle3" else BLOCK_CASES
    names = names or [name for name, case in cases.items() if engine == "llama.cpp" or not case.quantised]
    all_agree = True
    print(f"| Draft | Verdict | Served | `probe --engine {engine}` |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-served-") as scratch:
        for index, name in enumerate(names):
            folder = Path(scratch, f"draft-{index}")
            # If `launch` refuses a damaged copy, serve it as a user would: with the command for the valid draft.
            usual_command = launch_command(write_copy(Path(draft), target, folder, Case()), target, engine).command
            case = cases[name]
            copy = write_copy(Path(draft), target, folder, case)
            command = launch_command(copy, target, engine, draft_tokens=case.draft_tokens).command or usual_command
            if case.quantised:
                command = command.replace("--outtype bf16", "--outtype q8_0")
            cells, agrees = compare(engine, copy, target, command, Path(programs).resolve(), case.draft_tokens)
            print(f"| {' | '.join([name, *cells])} |{'' if agrees else ' DISAGREES'}", flush=True)
            all_agree &= agrees
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[3:] else __doc__)
