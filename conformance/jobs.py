"""Build the jobs that the engines' workers run, and send them to a worker.

A job is a JSON object with these keys:

    kind            "drafts", "init", "families" or "commands", or one of the kinds in block_jobs.py
    case            a name to print
    draft, target   the folders of the two models
    command         the serving command, or None for the engine's default flags
    predicted       our verdict
    taps            the taps that we expect the engine to capture (optional)
    reference       for "drafts" and "init", the file with the correct outputs of one draft step
    error_pattern   a regular expression that an error must match to count as the engine's failure (optional)
    gpu             for "commands", the GPU that SGLang should see
"""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from conformance import releases
from conformance.offline import OFFLINE
from conformance.tiny_targets import FAMILIES
from conformance.worker import TOKENS, aux_hidden_states
from eagle3_spec import cli, draft_config, launch_command
from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.engines import DEFAULT_ENGINES
from eagle3_spec.facts.releases import load_release
from eagle3_spec.runtime import load_draft
from eagle3_spec.runtime.attention import Cache
from testkit.drafts import CONFIG, MLA, Draft, validate
from testkit.engine_cases import CASES, EMBEDDING, HEAD, TARGET_TABLES, Case, write_target
from testkit.kimi import KIMI_K25

ENGINES = (*DEFAULT_ENGINES, "llama.cpp")


def run_jobs(engine: str, version: str | None, jobs: list[dict], scratch: Path) -> list[dict]:
    """Run the jobs in a new worker process, and return their results. The version None means the newest release."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "jobs.json").write_text(json.dumps(jobs))
    variables = dict.fromkeys(("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TMPDIR"), str(folder))
    variables["PYTHONPATH"] = releases.python_path(engine, version)
    if releases.is_older(engine, version):
        variables["OLDER_RELEASE"] = version
    # -P keeps the working folder, where the engines write their caches, off the import path.
    command = [sys.executable, "-P", "-m", f"conformance.{engine.replace('.', '')}_worker", folder / "jobs.json"]
    with (folder / "log").open("w") as log:
        status = subprocess.call(command, env=os.environ | OFFLINE | variables, stdout=log, stderr=log, cwd=folder)
    if status:
        sys.exit(f"The worker for {engine} {version or '(newest)'} crashed:\n{(folder / 'log').read_text()[-4000:]}")
    return json.loads((folder / "jobs.results").read_text())


# Drafts: does the engine load a small draft so that it computes the right outputs?


def draft_jobs(name: str, scratch: Path):
    """Yield (engine, job) for one engine case: unchanged, with the flags from `launch`, and after `fix`."""
    target = scratch / "target"
    if not target.exists():
        write_target(target)
    draft = CASES[name].write(scratch / "cases" / name)
    reference = write_reference(CASES[name], scratch, name)
    job = {"case": name, "draft": str(draft), "target": str(target), "reference": str(reference), "command": None}
    verdicts = validate(draft, target=target, engines=ENGINES).engines
    for engine in ENGINES:
        yield engine, job | {"predicted": verdicts[engine].verdict, "taps": verdicts[engine].taps}
        flags = ("--target", target, "--engine", engine)
        if verdicts[engine].flags_mend and (command := run_cli("launch", draft, *flags)):
            yield engine, job | {"case": f"{name}, launched", "command": command, "predicted": "ok"}
        if fixed := fixed_copy(draft, target, engine, scratch / "fixed" / name):
            verdict = validate(fixed, target=target, engines=[engine]).engines[engine].verdict
            changes = {
                "case": f"{name}, fixed for {fixed.name}",
                "draft": str(fixed),
                "command": run_cli("launch", fixed, *flags),
                "predicted": "unknown" if verdict == "unknown" else "ok",
            }
            yield engine, job | changes


def write_reference(case, scratch: Path, name: str) -> Path:
    """Save the outputs of one step of the case's undamaged draft, and return the file.

    Our own model computes them, in float32. The tests compare that model with the trainers' models.
    """
    model = load_draft(case.as_trained(scratch / "reference" / name).save())
    embedding = model.embed_tokens.weight if model.embed_tokens else TARGET_TABLES[f"model.{EMBEDDING}"].float()
    states = aux_hidden_states(case.taps if model.spec.use_aux_hidden_state else case.taps[-1:])
    normed, next_hidden = model.step(embedding[TOKENS][None], model.fuse(states.float()[None]), Cache())
    logits = model.logits(normed, None if model.head is not None else TARGET_TABLES[HEAD].float())[0]
    tokens = model.target_ids(torch.arange(logits.shape[1]))
    path = scratch / "reference" / f"{name}.pt"
    torch.save({"logits": logits, "next_hidden": next_hidden[0], "tokens": tokens, "embedding": embedding}, path)
    return path


def fixed_copy(draft: Path, target: Path, engine: str, parent: Path) -> Path | None:
    """Run `fix` for both default engines if possible, or else for this engine alone. Return None if it refuses."""
    attempts = {"both": DEFAULT_ENGINES} if engine in DEFAULT_ENGINES else {}
    attempts[engine] = [engine]
    for label, engines in attempts.items():
        fixed = parent / label
        if fixed.exists() or run_cli("fix", draft, fixed, "--target", target, "--engine", ",".join(engines)):
            return fixed
    return None


def run_cli(*arguments) -> str | None:
    """Run eagle3-spec in this process. Return its output, or None if it fails."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        status = cli.main([*map(str, arguments)])
    return None if status else output.getvalue()


# Init: does the engine load a draft with the config that `init` writes for Kimi-K2.5, at a reduced size?

_INIT_ARGUMENTS = {
    "kimi-k2.5-mla": {"trainer": "torchspec", "attention": "mla"},
    "kimi-k2.5-mla-reduced-vocabulary": {"trainer": "torchspec", "attention": "mla", "draft_vocab_size": 64},
    "kimi-k2.5-llama": {"trainer": "specforge", "draft_vocab_size": 64},
}


def init_jobs(name: str, scratch: Path):
    """Yield (engine, job) for one config from `init`. The target keeps Kimi-K2.5's RoPE and the sizes of its heads."""
    target = scratch / "init" / name / "target"
    target.mkdir(parents=True)
    family = FAMILIES["kimi-k2.5"]
    rope = {"rope_theta": 50000.0, "rope_scaling": KIMI_K25["text_config"]["rope_scaling"] | {"factor": 2.0}}
    (target / "config.json").write_text(json.dumps(family | {"text_config": family["text_config"] | rope}))
    with warnings.catch_warnings(action="ignore"):
        config = draft_config(target, **_INIT_ARGUMENTS[name])
    case = Case(trained=lambda draft: draft.built_from(config))
    draft = case.write(target.with_name("draft"))
    job = {"case": name, "draft": str(draft), "target": str(target), "predicted": "ok", "taps": list(case.taps)}
    job["reference"] = str(write_reference(case, scratch, name))
    for engine in DEFAULT_ENGINES:
        yield engine, job | {"command": None}


# Families: which hidden states does the engine capture from a tiny target of each model family?

# These cover no ids, each way of numbering the layers, and the first and last layer.
_AUX_LAYER_IDS = (None, [1, 5, 8], [3, 7, 10], [0, 4, 11], [2, 6, 12])
# An error counts only if it is about the capture hook, an id past the last layer, or a missing residual.
CAPTURE_ERRORS = r"eagle3|index \d+ is out of range|NoneType"


def family_jobs(name: str, scratch: Path):
    """Yield (engine, job) for one family of targets, with each list of aux layer ids."""
    target = scratch / "families" / name
    target.mkdir(parents=True)
    (target / "config.json").write_text(json.dumps(FAMILIES[name]))
    for index, ids in enumerate(_AUX_LAYER_IDS):
        draft = Draft(scratch / "families" / f"{name}-{index}").ids(ids, ids).save()
        verdicts = validate(draft, target=target).engines
        job = {"case": f"{name}, ids {ids}", "draft": str(draft), "target": str(target), "command": None}
        job["error_pattern"] = CAPTURE_ERRORS
        for engine in DEFAULT_ENGINES:
            taps = verdicts[engine].taps
            predicted = _predict_capture(engine, FAMILIES[name]["architectures"][0], taps)
            yield engine, job | {"predicted": predicted, "taps": taps if predicted == "ok" else None}


def _predict_capture(engine: str, architecture: str, taps: list[int]) -> str:
    """Return our verdict on capturing the target's states alone. These jobs do not load the draft."""
    release = load_release(engine)
    if len(taps) != 3 or architecture in release.refused:
        return "fails"
    return "ok" if release.capture(architecture).whole_state else "degrades"


# Commands: does the engine accept the command that `launch` prints for each real target?

_TARGET_FOLDERS = Path(os.environ.get("EAGLE3_SPEC_TEST_DATA", "absent"), "corpus", "target-folders")
REAL_TARGETS = sorted(path.parent.name for path in _TARGET_FOLDERS.glob("*/config.json"))
_DRAFT_LAYERS = {
    "llama": {},
    "mla": MLA | {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "model_type": "kimi_k2", "num_key_value_heads": 32},
}
# For each GPU, the compute capability and the platform checks of SGLang that are true. vLLM uses its CPU platform.
GPUS = {
    "Ampere": {"capability": (8, 0), "checks": "is_cuda has_flashinfer"},
    "Hopper": {"capability": (9, 0), "checks": "is_cuda has_flashinfer is_sm90 is_hopper_with_cuda_12_3"},
    "Blackwell": {"capability": (10, 0), "checks": "is_cuda has_flashinfer is_sm100 is_sm100_or_sm110 is_blackwell"},
}
_CONFIG_CLASS = """
from transformers import PretrainedConfig

class {name}(PretrainedConfig):
    model_type = "{model_type}"

    def __init__(self, **keys):
        parts = [key for key in ("text_config", "vision_config") if isinstance(keys.get(key), dict)]
        super().__init__(**keys | {{key: PretrainedConfig(**keys[key]) for key in parts}})
"""


def command_jobs(name: str, scratch: Path):
    """Yield (engine, job) for one real target, with a Llama draft and an MLA draft.

    The drafts are config files without weights. They use float16 and a short context, so that they need many flags.
    """
    target = _copy_target(name, scratch)
    spec = open_target(target).spec
    config = CONFIG | {"hidden_size": spec.hidden_size, "vocab_size": spec.vocab_size, "num_attention_heads": 32}
    config |= {"head_dim": 128, "num_key_value_heads": 8, "eagle_config": {}, "torch_dtype": "float16"}
    for layer, changes in _DRAFT_LAYERS.items():
        config_file = scratch / "commands" / f"{name}-{layer}" / "config.json"
        config_file.parent.mkdir(parents=True)
        config_file.write_text(json.dumps(config | changes))
        verdicts = validate(config_file, target=target).engines
        for engine in DEFAULT_ENGINES:
            command = launch_command(config_file, target, engine).command
            if not command or verdicts[engine].undecided:  # we make no prediction for this target
                continue
            job = {"draft": str(config_file.parent), "target": str(target), "command": command, "predicted": "ok"}
            for device in GPUS if engine == "sglang" else ["a CPU"]:
                yield engine, job | {"case": f"{name}, {layer} draft, on {device}", "gpu": GPUS.get(device)}


def _copy_target(name: str, scratch: Path) -> Path:
    """Copy a real target's folder. The test data has no Python files, so add a config class if the target needs one."""
    folder = shutil.copytree(_TARGET_FOLDERS / name, scratch / "commands" / name.replace("-", "_").replace(".", "_"))
    folder.chmod(0o755)
    config = json.loads((folder / "config.json").read_text())
    if config_class := config.get("auto_map", {}).get("AutoConfig"):
        module, _, class_name = config_class.rpartition(".")
        (folder / f"{module}.py").write_text(_CONFIG_CLASS.format(name=class_name, model_type=config["model_type"]))
    return folder


JOB_KINDS = {
    "drafts": (draft_jobs, list(CASES)),
    "init": (init_jobs, list(_INIT_ARGUMENTS)),
    "families": (family_jobs, list(FAMILIES)),
    "commands": (command_jobs, REAL_TARGETS),
}
"""For each kind of job, the function that builds the jobs of one case, and the names of the cases."""
