"""Serve a trained draft and faulty and fixed copies with a real engine, and compare it with the verdict and the probe.

python conformance/served.py ENGINE PROGRAMS DRAFT [CASE ...]

ENGINE is sglang, vllm or llama.cpp, and PROGRAMS the bin folder of its environment.
DRAFT is a sound draft for SmolLM2-135M-Instruct, with no norm flags.
"""

import json
import sys
import tempfile
from importlib import resources
from pathlib import Path

import llamacpp_server
import sglang_server
import vllm_server
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from eagle3_spec import InvalidCheckpointError, fix_checkpoint, launch_command, probe_checkpoint, validate_checkpoint

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = "eagle_aux_hidden_state_layer_ids"
# llama.cpp does not compute in float32, and drafts no token past the end of an answer. So its accept length only has to
# be this close to the probe's. The other engines must give the same counts as the probe.
LLAMA_CPP_TOLERANCE = 0.03
PROMPTS = (resources.files("eagle3_spec.commands.probe") / "prompts.txt").read_text("utf-8").splitlines()[:12]
SERVERS = {"sglang": sglang_server.serve, "vllm": vllm_server.serve, "llama.cpp": llamacpp_server.serve}
_TARGET_FILES, QUANTISED = ["*.json", "*.txt", "model.safetensors"], "in Q8_0"
OTHER_IDS = {"eagle_config": {IDS: [4, 9, 19]}}
OTHER_ROPE = {"rope_theta": 100.0, "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}
LINEAR_ROPE = {"rope_parameters": {"rope_theta": 100000.0, "rope_type": "linear", "factor": 4.0}}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention"]}
# For each case: the keys that change in the config, what becomes of d2t, and whether `fix` then rewrites the copy.
CASES = {
    "as trained": ({}, None, False),
    QUANTISED: ({}, None, False),
    "other ids in `eagle_config`": (OTHER_IDS, None, False),
    "the same after `fix`": (OTHER_IDS, None, True),
    "other top-level ids": ({"eagle_config": {}, IDS: [1, 14, 26]}, None, False),
    "top-level ids in reverse": ({"eagle_config": {}, IDS: [27, 15, 2]}, None, False),
    "`norm_before_residual` flipped": ({"norm_before_residual": True}, None, False),
    "`norm_output` flipped": ({"norm_output": True}, None, False),
    "`rope_theta` 100": (OTHER_ROPE, None, False),
    "linear RoPE scaling": (LINEAR_ROPE, None, False),
    "a sliding window of 4": (WINDOW, None, False),
    "`d2t` zeroed": ({}, lambda d2t: d2t * 0, False),
    "`d2t` absolute": ({}, lambda d2t: d2t + d2t.new_tensor(range(len(d2t))), False),
    "`d2t` absolute, after `fix`": ({}, lambda d2t: d2t + d2t.new_tensor(range(len(d2t))), True),
}


def write_copy(draft: Path, target: str, folder: Path, keys: dict, new_map, is_fixed: bool) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((draft / "config.json").read_text()) | keys))
    tensors = load_file(draft / "model.safetensors")
    save_file(tensors | ({"d2t": new_map(tensors["d2t"])} if new_map else {}), folder / "model.safetensors")
    if is_fixed:
        fix_checkpoint(folder, folder := folder.with_suffix(".fixed"), target)
    return folder


def probed(engine: str, copy: Path, target: str, answers: list[dict]):
    """None if the probe refuses the copy, as it does one with an error."""
    (path := copy.with_suffix(".jsonl")).write_text("".join(f"{json.dumps(answer)}\n" for answer in answers))
    try:
        return probe_checkpoint(copy, target, prompts=path, engine=engine, device="cpu")
    except InvalidCheckpointError:
        return None


def compare(engine: str, copy: Path, target: str, command: str, programs: Path) -> tuple[list[str], bool]:
    """The cells of a row, and whether they agree."""
    judged = {"command": command} if engine != "llama.cpp" else {"engines": [engine]}
    verdict = validate_checkpoint(copy, target=target, **judged).engines[engine].verdict
    try:
        answers, accepted, rounds = SERVERS[engine](command, PROMPTS, programs, log := copy.with_suffix(".log"))
    except OSError:
        print("" if verdict == "fails" else log.read_text()[-4000:], end="", file=sys.stderr)
        return [verdict, "crashes", "not run"], verdict == "fails"
    served = f"{1 + accepted / rounds:.2f} ({accepted} / {rounds})"
    # The probe reads the very file that llama.cpp ran.
    source = next(copy.parent.glob(f"{copy.name}-eagle3.gguf"), copy)
    if (report := probed(engine, source, target, answers)) is None:
        return [verdict, served, "refuses"], verdict == "degrades"
    if engine == "llama.cpp":
        agrees = abs(report.accept_length - 1 - accepted / rounds) <= LLAMA_CPP_TOLERANCE
    else:
        agrees = (report.accepted, report.rounds) == (accepted, rounds)
    predicted = f"{report.accept_length:.2f} ({report.accepted} / {report.rounds})"
    return [verdict, served, predicted], agrees and verdict != "fails"


def main(engine: str, programs: str, draft: str, *only: str) -> int:
    if not Path(draft, "model.safetensors").exists():
        sys.exit(f"There is no draft in {draft}. Train one with scripts/train_draft.py, and give it as DRAFT=folder.")
    target, wrong = snapshot_download(TARGET, allow_patterns=_TARGET_FILES, ignore_patterns="*/*"), 0
    print(f"| Draft | Verdict | Served | `probe --engine {engine}` |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-served-") as scratch:
        for index, name in enumerate(only or [name for name in CASES if engine == "llama.cpp" or name != QUANTISED]):
            place = Path(scratch, f"draft-{index}")
            # Where `launch` refuses, the user would start the copy as if it were the sound draft.
            usual = launch_command(write_copy(Path(draft), target, place, *CASES["as trained"]), target, engine).command
            copy = write_copy(Path(draft), target, place, *CASES[name])
            command = launch_command(copy, target, engine).command or usual
            command = command.replace("--outtype bf16", "--outtype q8_0") if name == QUANTISED else command
            cells, agrees = compare(engine, copy, target, command, Path(programs).resolve())
            print(f"| {' | '.join([name, *cells])} |{'' if agrees else ' DISAGREES'}", flush=True)
            wrong += not agrees
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[3:] else __doc__)
