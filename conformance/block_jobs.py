"""Build the jobs for DFlash and DSpark drafts. jobs.py describes the keys of a job.

The kind "blocks" compares the logits of one block, with the Markov bias, with those of the draft as it was trained.
The kind "block-families" finds the hidden states that an engine captures from each family of targets.
"""

import json
from pathlib import Path

import torch

from conformance import worker
from conformance.jobs import CAPTURE_ERRORS, GPUS, fixed_copy, run_cli
from conformance.tiny_targets import FAMILIES
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.io.locate import locate
from eagle3_spec.runtime import load_draft
from testkit.block_cases import ANSWERS, BLOCK_CASES
from testkit.block_commands import BLOCK_COMMANDS, command_with, simplest_command
from testkit.block_drafts import HEADS, BlockDraft
from testkit.drafts import validate
from testkit.engine_cases import EMBEDDING, HEAD, TARGET_TABLES, write_target

_FAMILY_IDS = ([1, 5, 8], [0, 4, 11])


def base_job(name: str, trained: BlockDraft, published: BlockDraft, scratch: Path) -> dict:
    """Write the target, the draft and its reference outputs, and return the keys that all of the draft's jobs share."""
    target = scratch / "target"
    if not target.exists():
        write_target(target)
    folder = scratch / "blocks" / str(len(list(scratch.glob("blocks/*"))))  # vLLM guesses the method from the path
    model = load_draft(trained.save(folder / "trained"))
    spec = model.spec
    embedding = model.embed_tokens.weight if model.embed_tokens else TARGET_TABLES[f"model.{EMBEDDING}"].float()
    tokens, _ = worker.block_inputs(spec.mask_token_id, spec.block_size)
    states = worker.aux_hidden_states(spec.taps)[None, : worker.CONTEXT_LENGTH].float()
    hidden = model(states, embedding[tokens][None])[:, spec.first_predicting_row :]
    head = None if model.head is not None else TARGET_TABLES[HEAD].float()
    logits = model.markov_logits(hidden, worker.previous_tokens(hidden.shape[1])[None], head)[0]
    torch.save({"logits": logits, "tokens": model.target_ids(torch.arange(logits.shape[1]))}, folder / "reference.pt")
    paths = {"draft": published.save(folder / "draft"), "target": target, "reference": folder / "reference.pt"}
    return {key: str(path) for key, path in paths.items()} | {"case": name, "gpu": GPUS["Hopper"]}


def default_command(engine: str, job: dict) -> str:
    """Return the command that a verdict without --command is about."""
    draft = Checkpoint(locate(job["draft"]), with_weights=True, target=None)
    method = engine_for(engine, draft.algorithm).method(draft)
    return simplest_command(engine, method, draft.default_draft_tokens, job["draft"], job["target"])


def block_jobs(name: str, scratch: Path):
    """Yield (engine, job) for one case: unchanged, with the flags from `launch`, and after `fix`."""
    case = BLOCK_CASES[name]
    job = base_job(name, case.trained, case.published, scratch)
    draft = Path(job["draft"])
    verdicts = validate(draft, target=job["target"]).engines
    for engine in DEFAULT_ENGINES:
        verdict = verdicts[engine]
        yield (
            engine,
            job | {"command": default_command(engine, job), "predicted": verdict.verdict, "taps": verdict.taps},
        )
        flags = ("--target", job["target"], "--engine", engine)
        if verdict.flags_mend and (command := run_cli("launch", draft, *flags)):
            yield engine, job | {"case": f"{name}, launched", "command": command, "predicted": "ok"}
        fixed = fixed_copy(draft, job["target"], engine, draft.parent)
        if fixed and (
            verdict.verdict != "ok" or json.loads((fixed / "config.json").read_text()) != case.published.config
        ):
            is_unknown = validate(fixed, target=job["target"]).engines[engine].verdict == "unknown"
            changes = {"case": f"{name}, fixed for {fixed.name}", "draft": str(fixed)}
            changes |= {"command": run_cli("launch", fixed, *flags), "predicted": "unknown" if is_unknown else "ok"}
            yield engine, job | changes


def command_jobs(name: str, scratch: Path):
    """Yield (engine, job) for one hand-written command, with the verdict of `validate --command`."""
    engine, draft, flags = BLOCK_COMMANDS[name]
    job = base_job(name, draft, draft, scratch)
    command = command_with(engine, flags, job["draft"], job["target"])
    yield engine, job | {"command": command, "predicted": validate(None, command=command).engines[engine].verdict}


def family_jobs(name: str, scratch: Path):
    """Yield (engine, job) for one family of targets, with each algorithm and list of layer ids."""
    target = scratch / "block-families" / name
    target.mkdir(parents=True)
    (target / "config.json").write_text(json.dumps(FAMILIES[name]))
    drafts = (BlockDraft.of("specforge-dflash"), BlockDraft.of("specforge-dspark", HEADS))
    for index, (draft, ids) in enumerate(zip(drafts, _FAMILY_IDS, strict=True)):
        folder = draft.edited({"dflash_config.target_layer_ids": ids}).save(target.with_name(f"{name}-{index}"))
        verdicts = validate(folder, target=target).engines
        job = {"case": f"{name}, ids {ids}", "draft": str(folder), "target": str(target), "gpu": GPUS["Hopper"]}
        job["error_pattern"] = f"{CAPTURE_ERRORS}|layers_to_capture"
        for engine in DEFAULT_ENGINES:
            taps = verdicts[engine].taps
            predicted = _predict_capture(engine, folder, FAMILIES[name]["architectures"][0], taps)
            changes = {"predicted": predicted, "taps": taps if predicted == "ok" else None}
            yield engine, job | changes | {"command": default_command(engine, job)}


def _predict_capture(engine: str, draft: Path, architecture: str, taps: list[int]) -> str:
    release = engine_for(engine, Checkpoint(locate(draft), with_weights=False, target=None).algorithm).release
    if architecture not in release.targets:
        return "fails" if architecture in release.refused else "unknown"
    if len(taps) != 3:
        return "fails"
    return "ok" if release.capture(architecture).whole_state else "degrades"


def store_answers(engine: str, kind: str, jobs: list[dict], results: list[dict]) -> None:
    """Store the engine's verdict on each unchanged case, for tests/engines/test_block_drafts.py."""
    pairs = zip(jobs, results, strict=True)
    answers = {job["case"]: result["verdict"] for job, result in pairs if job["case"] in BLOCK_JOB_KINDS[kind][1]}
    ANSWERS.mkdir(exist_ok=True)
    (ANSWERS / f"{engine}-{kind}.json").write_text(json.dumps(answers, indent=0) + "\n")


STORED_KINDS = ("blocks", "block-commands")
BLOCK_JOB_KINDS = {
    "blocks": (block_jobs, list(BLOCK_CASES)),
    "block-commands": (command_jobs, list(BLOCK_COMMANDS)),
    "block-families": (family_jobs, list(FAMILIES)),
}
