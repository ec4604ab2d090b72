"""Small drafts for a Llama target: each as it is, as `launch` would start it, and as `fix` rewrites it."""

import contextlib
import io
from pathlib import Path

import torch
from inputs import TOKENS, states

from eagle3_spec.cli import main as eagle3_spec
from eagle3_spec.engines import DEFAULT_ENGINES
from eagle3_spec.runtime import load_draft
from eagle3_spec.runtime.attention import Cache
from testkit.drafts import validate
from testkit.engine_cases import CASES, EMBEDDING, HEAD, TARGET_TABLES, write_target

NAMES, ENGINES = list(CASES), (*DEFAULT_ENGINES, "llama.cpp")


def record_intent(case, scratch: Path, name: str) -> Path:
    """What the sound draft computes in float32, by the model that the tests hold against the trainers."""
    model = load_draft(case.sound(scratch / "sound" / name).save())
    table = model.embed_tokens.weight if model.embed_tokens else TARGET_TABLES[f"model.{EMBEDDING}"].float()
    inputs = states(case.taps if model.spec.use_aux_hidden_state else case.taps[-1:])
    normed, carried = model.step(table[TOKENS][None], model.fuse(inputs.float()[None]), Cache())
    logits = model.logits(normed, None if model.head is not None else TARGET_TABLES[HEAD].float())[0]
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


def jobs_for(name: str, scratch: Path):
    """Each engine with a job: a folder, flags, and what we say will happen."""
    target = scratch / "target" if (scratch / "target").exists() else write_target(scratch / "target")
    draft, intent = CASES[name].write(scratch / "cases" / name), str(record_intent(CASES[name], scratch, name))
    verdicts = validate(draft, target=target, engines=ENGINES).engines
    for engine in ENGINES:
        job = {"case": name, "draft": str(draft), "intent": intent, "command": None, "ours": verdicts[engine].verdict}
        job |= {"target": str(target)}
        yield engine, job | {"taps": verdicts[engine].taps}
        flags = ("--target", target, "--engine", engine)
        if verdicts[engine].flags_mend and (command := quietly("launch", draft, *flags)):
            yield engine, job | {"case": f"{name}, launched", "command": command, "ours": "ok"}
        for label, named in [("both", DEFAULT_ENGINES)] * (engine in DEFAULT_ENGINES) + [(engine, (engine,))]:
            fixed = scratch / "fixed" / label / name
            if fixed.exists() or quietly("fix", draft, fixed, "--target", target, "--engine", ",".join(named)):
                is_open = validate(fixed, target=target, engines=[engine]).engines[engine].verdict == "unknown"
                copy = {
                    "case": f"{name}, fixed for {label}",
                    "draft": str(fixed),
                    "ours": "unknown" if is_open else "ok",
                }
                yield engine, job | copy | {"command": quietly("launch", fixed, *flags)}
                break
