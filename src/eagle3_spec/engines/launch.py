"""The command that serves a draft as intended."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from eagle3_spec.engines.case import Case
from eagle3_spec.engines.judge import Judgement
from eagle3_spec.engines.sglang import SGLang
from eagle3_spec.engines.taps import shifted
from eagle3_spec.engines.vllm import VLLM
from eagle3_spec.io.locate import CONFIG, Location
from eagle3_spec.report import Record, Text
from eagle3_spec.wording import show

DRAFT_STEPS = 3
_OPTIONS_FILE = "eagle3-options.yaml"


class Launch(Record):
    engine: str
    version: str
    command: Text | None
    """None where no flag makes the engine serve the draft as intended."""
    obstacles: list[Text]
    notes: list[Text]


@dataclass(frozen=True)
class _Name:
    """What an engine is told to load."""

    path: str
    revision: str | None = None


def plan_launch(judgement: Judgement, case: Case | None, tp: int | None) -> Launch:
    engine, notes = (
        judgement.engine,
        [f"Not decided: {item.reason}." for item in judgement.lasting if item.kind == "unknown"],
    )
    if judgement.obstacles or case is None or case.target_files is None:
        obstacles = [issue.reason for issue in judgement.obstacles or judgement.lasting]
        return Launch(engine=engine.name, version=engine.version, command=None, obstacles=obstacles, notes=[])
    draft = _name(case.checkpoint.location, "DRAFT", notes)
    target = _name(case.target_files.location, "TARGET", notes)
    if case.trained.doubt:
        notes.append(
            f"{case.trained.doubt} This command presumes {show(case.trained.taps)}. If that is wrong, run fix --taps."
        )
    if case.target_files.spec.remote_code:
        notes.append("The target has code of its own. If the engine asks for it and you trust it, allow remote code.")
    if engine.evidence == "source":
        notes.append(f"{engine.label} was read from its source, and not run.")
    if isinstance(engine, SGLang):
        command = shell_join(_sglang(engine, case, draft, target, tp, notes))
    elif isinstance(engine, VLLM):
        command = shell_join(_vllm(draft, target, tp))
        if not engine.old and (limit := case.declared.rope.yarn_limit) and limit < case.target_files.spec.context:
            notes.append(
                f"vLLM will hold the server to {limit:,} positions, which is as far as the draft's YaRN reaches."
            )
    else:
        command = _tensorrt(case, draft, target, tp)
    return Launch(engine=engine.name, version=engine.version, command=command, obstacles=[], notes=notes)


def _name(location: Location, placeholder: str, notes: list[str]) -> _Name:
    if location.hub:  # pinned to the commit that was checked, if the user chose a revision
        return _Name(location.hub.repo, None if location.hub.revision == "main" else location.source.revision)
    if location.lone_config and location.config_name != CONFIG:
        notes.append(f"In place of {placeholder}, write the folder or Hub id that {location.config_name} belongs to.")
        return _Name(placeholder)
    path = Path(location.label).expanduser()
    text = str(path if path.is_dir() else path.parent)
    return _Name(f"./{text}" if text.startswith("-") else text)


def _flag(name: str, value: object) -> list[str]:
    return [name, str(value)] if value else []


def _sglang(engine: SGLang, case: Case, draft: _Name, target: _Name, tp: int | None, notes: list[str]) -> list[str]:
    if limit := engine.context_limit(case):
        notes.append(
            f"--context-length holds the server to the draft's {limit:,} positions. To serve the target's whole "
            "context, drop it and set SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1. Acceptance may then fall."
        )
    plain_draft = case.target and case.target.quantised and not case.declared.quantised and not engine.old
    return [
        *(["python", "-m", "sglang.launch_server"] if engine.old else ["sglang", "serve"]),
        *("--model-path", target.path, *_flag("--revision", target.revision), *_flag("--tp-size", tp)),
        *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", draft.path),
        *("--speculative-num-steps", str(DRAFT_STEPS), "--speculative-eagle-topk", "1"),
        *("--speculative-num-draft-tokens", str(DRAFT_STEPS + 1)),
        *_flag("--speculative-draft-model-revision", draft.revision),
        *_flag("--speculative-draft-model-quantization", plain_draft and "unquant"),
        *_flag("--speculative-draft-window-size", engine.window(case)),
        *_flag("--context-length", limit),
        *_flag("--dtype", engine.common_dtype(case)),
    ]


def _vllm(draft: _Name, target: _Name, tp: int | None) -> list[str]:
    # Without the method, vLLM guesses it from the path.
    settings = {"method": "eagle3", "model": draft.path, "num_speculative_tokens": DRAFT_STEPS}
    settings |= {"revision": draft.revision} if draft.revision else {}
    sizes = [*_flag("--revision", target.revision), *_flag("--tensor-parallel-size", tp)]
    return ["vllm", "serve", target.path, *sizes, "--speculative-config", json.dumps(settings, ensure_ascii=False)]


def _tensorrt(case: Case, draft: _Name, target: _Name, tp: int | None) -> str:
    settings = {"decoding_type": "Eagle3", "max_draft_len": DRAFT_STEPS, "speculative_model": draft.path}
    if case.trained.taps:
        settings["eagle3_layers_to_capture"] = shifted(case.trained.taps, -1)
    options = json.dumps({"speculative_config": settings}, ensure_ascii=False)  # JSON is YAML too
    serve = ["trtllm-serve", target.path, *_flag("--tp_size", tp), "--config", _OPTIONS_FILE]
    return f"printf '%s\\n' {shell_join([options])} > {_OPTIONS_FILE} && {shell_join(serve)}"


def shell_join(words: list[str]) -> str:
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    """One shell word on one line, with nothing in it that a terminal or a CI runner acts on."""
    if word.isprintable() and "##" not in word:
        return shlex.quote(word)
    raw = word.encode(errors="surrogateescape")
    return (
        "$'"
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b"'\\#" else f"\\x{byte:02x}" for byte in raw)
        + "'"
    )
