"""Write and read vLLM's command line. From config/speculative.py and engine/arg_utils.py."""

import json
import os

from eagle3_spec.engines.commandline import Command, Line, Options, needs_shell
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.wording import clip, flag, shell_join

CONFIG, LONGER_CONTEXT = "--speculative-config", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
_TP, _OVERRIDES = "--tensor-parallel-size", "--hf-overrides"
_METHOD, _DRAFT, _TOKENS = (f"{CONFIG}.{key}" for key in ("method", "model", "num_speculative_tokens"))
_SUBFOLDER = f"{CONFIG}.subfolder"
_SHORTHANDS = {"--spec-method": _METHOD, "--spec-model": _DRAFT, "--spec-tokens": _TOKENS}
_OPTIONS = {CONFIG: ("-sc",), _TP: ("-tp",), "--pipeline-parallel-size": ("-pp",)}
_OPTIONS |= {name: (short,) for short, name in _SHORTHANDS.items()}
_PLAIN = ("--model", "--revision", "--max-model-len", "--dtype", "--trust-remote-code", "--model-impl", "--config")
_NEWER_FLAGS = {"-sc": "short-config-flag"} | dict.fromkeys(_SHORTHANDS, "spec-flags")
_EXAMPLE = f"""{CONFIG} '{{"method": "eagle3", "model": "DRAFT", "num_speculative_tokens": 3}}'"""
_MISTAKES = {"--tp": _TP, "--tp-size": _TP, "--context-length": "--max-model-len", "--model-path": "--model"}
_MISTAKES |= dict.fromkeys(("--speculative-model", "--num-speculative-tokens", "--speculative-algorithm"), _EXAMPLE)
# The entry point of its container image is the server.
_STARTS = (("vllm", "serve"), (r"vllm\.entrypoints\.cli\.main", "serve"), (r"vllm\.entrypoints\.openai\.api_server",))
_IMAGE = "vllm-openai"


def write(serving: Serving, flags: Flags) -> str:
    # Without the method, vLLM guesses it from the path.
    settings = {"method": "eagle3", "model": serving.draft, "num_speculative_tokens": flags.draft_tokens}
    settings |= {"revision": serving.draft_revision} if serving.draft_revision else {}
    words = ["vllm", "serve", str(serving.target), *flag("--revision", serving.target_revision), *flag(_TP, flags.tp)]
    words += ["--trust-remote-code"] if flags.remote_code else []
    return shell_join([*words, CONFIG, json.dumps(settings, ensure_ascii=False)])


def read(line: Line) -> Command | None:
    starts = (line.after(*program) for program in (*_STARTS, (rf"{_IMAGE}(:.+)?",)))
    if (words := next((words for words in starts if words is not None), None)) is None:
        return None
    options = Options.read(words, _OPTIONS | dict.fromkeys(_PLAIN, ()))
    given = options.values
    target = given.get("--model") or next(iter(options.positional), None)
    options.check_reach(target, _OVERRIDES)
    options.refuse_mistakes(_MISTAKES)
    if any(name.startswith(CONFIG) for name in given) and _spread_settings(options):
        _find_subfolder(options, target)
        if options.is_complete:
            _check_settings(options)
    serving = Serving(given.get(_DRAFT), given.get(f"{CONFIG}.revision"), target, given.get("--revision"))
    uses = [(_NEWER_FLAGS[name], name) for name in options.written if name in _NEWER_FLAGS]
    return Command("vllm", serving, _flags(options, line), uses, line.image_version(_IMAGE))


def _flags(options: Options, line: Line) -> Flags:
    given, tp = options.values, options.number(_TP)
    if options.number(f"{CONFIG}.draft_tensor_parallel_size") not in (None, 1, tp or 1):
        reason = "refuses a draft_tensor_parallel_size other than 1 or the target's"
        options.refuse(reason, "Drop that key. The draft is split as the target is in any case.")
    return Flags(
        tp=tp,
        stages=options.number("--pipeline-parallel-size") or 1,
        draft_tokens=options.number(_TOKENS),
        context=None if given.get("--max-model-len") in ("auto", "-1") else options.number("--max-model-len"),
        allows_longer_context=options.switch(line, LONGER_CONTEXT),
        dtype=options.dtype(),
        remote_code="--trust-remote-code" in given,
        own_target_class=given.get("--model-impl", "auto") in ("auto", "vllm"),
        is_complete=options.is_complete,
        settings=tuple(name.split(".")[1] for name in given if name.startswith(f"{CONFIG}.")),
        faults=tuple(options.faults),  # last, since reading a value may add one
    )


def _json_fault(error: Exception) -> str:
    """Say where the value is wrong without showing it, since it may hold a secret."""
    if isinstance(error, json.JSONDecodeError):
        return f"its value has a syntax error at character {error.pos + 1} ({error.msg})"
    return "its value is not one"


def _spread_settings(options: Options) -> bool:
    """Turn the JSON object into the dotted options that vLLM also takes. False if it cannot be read."""
    text = options.values.get(CONFIG, "{}")
    try:
        stated = {key.replace("-", "_"): value for key, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError, RecursionError) as error:
        if needs_shell(text):
            options.cannot_tell(f"{CONFIG} holds a variable, which is not expanded", "Write the value itself.")
        else:
            mend = "Write it as JSON, with double quotes inside and single quotes around it."
            options.refuse(f"needs a JSON object for {CONFIG}, but {_json_fault(error)}", mend)
        return False
    settings = {f"{CONFIG}.{key}": str(value) for key, value in stated.items()}
    for short in (short for short in options.written if _SHORTHANDS.get(short) in settings):
        options.refuse(f"refuses {short} beside the same setting in {CONFIG}", f"Drop {short}.")
    options.values.update(settings | options.values)
    return True


def _find_subfolder(options: Options, target: str | None) -> None:
    """Without a model, the draft lies in a subfolder of the target, by default the one named after the method."""
    given = options.values
    if _DRAFT in given and _SUBFOLDER in given:
        options.refuse('refuses "subfolder" together with "model"', "Drop one of them.")
    elif _DRAFT not in given and target and (folder := given.get(_SUBFOLDER) or given.get(_METHOD)):
        path = f"{target}/{folder}"
        if _SUBFOLDER in given or os.path.lexists(path):
            given |= {_SUBFOLDER: folder, _DRAFT: path}


def _check_settings(options: Options) -> None:
    given, mend = options.values, f'Set "method": "eagle3" in {CONFIG}.'
    path = given.get(_DRAFT, "").lower()
    if f"{CONFIG}.tensor_parallel_size" in given:
        options.refuse(f'refuses "tensor_parallel_size" in {CONFIG}', "Drop it. The draft is split as the target is.")
    if not path:
        options.refuse("is given no draft", f'Set "model" in {CONFIG} to the draft.')
    if _METHOD not in given and needs_shell(path):
        options.cannot_tell("it guesses the method from the draft's path, which is not expanded", mend)
    elif _METHOD not in given and ("eagle-" in path or "eagle3" not in path):
        guess = "eagle" if "eagle-" in path else "draft_model"
        options.refuse(f"guesses the method {guess} from the draft's path", mend)
    elif (method := options.text(_METHOD)) not in (None, "eagle3"):
        options.refuse(f"does not run an EAGLE-3 draft under the method {clip(str(method))}", mend)
