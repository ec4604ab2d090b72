"""Write and read SGLang's command line."""

from eagle3_spec.engines.commandline import Command, Line, Options
from eagle3_spec.engines.flags import DRAFT_TOKENS, Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.wording import clip, flag, listing, shell_join

DRAFT_BACKEND, DRAFT_QUANTISATION = "--speculative-draft-attention-backend", "--speculative-draft-model-quantization"
WINDOW, LONGER_CONTEXT = "--speculative-draft-window-size", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
_ALGORITHM, _DRAFT = "--speculative-algorithm", "--speculative-draft-model-path"
_DRAFT_REVISION = "--speculative-draft-model-revision"
_STEPS, _TOPK, _TOKENS = "--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens"
_NEWER_FLAGS = {DRAFT_BACKEND: "draft-backend-flag", DRAFT_QUANTISATION: "draft-quantisation", WINDOW: "window-flag"}
_OPTIONS = {
    "--model-path": ("--model",),
    _DRAFT: ("--speculative-draft-model", "--speculative-draft"),
    "--tp-size": ("--tensor-parallel-size",),
    "--pp-size": ("--pipeline-parallel-size",),
    **dict.fromkeys((_ALGORITHM, _DRAFT_REVISION, _STEPS, _TOPK, _TOKENS, *_NEWER_FLAGS), ()),
    **dict.fromkeys(("--revision", "--context-length", "--dtype", "--quantization", "--trust-remote-code"), ()),
    **dict.fromkeys(("--attention-backend", "--decode-attention-backend", "--model-impl", "--config"), ()),
}


def write(serving: Serving, flags: Flags, has_serve_command: bool) -> str:
    steps = flags.draft_tokens or DRAFT_TOKENS
    words = [
        *(["sglang", "serve"] if has_serve_command else ["python", "-m", "sglang.launch_server"]),
        *flag("--model-path", serving.target),
        *flag("--revision", serving.target_revision),
        *flag("--tp-size", flags.tp),
        *(_ALGORITHM, "EAGLE3", *flag(_DRAFT, serving.draft), _STEPS, str(steps), _TOPK, "1", _TOKENS, str(steps + 1)),
        *flag(_DRAFT_REVISION, serving.draft_revision),
        *flag(DRAFT_QUANTISATION, flags.draft_quantisation),
        *flag(WINDOW, flags.window),
        *flag(DRAFT_BACKEND, flags.draft_backend),
        *flag("--attention-backend", flags.backend),
        *flag("--context-length", flags.context),
        *flag("--dtype", flags.dtype),
        *(["--trust-remote-code"] if flags.remote_code else []),
    ]
    return shell_join(words)


def read(line: Line) -> Command | None:
    serve = line.after("sglang", "serve")
    if (words := line.after("sglang.launch_server") if serve is None else serve) is None:
        return None
    options = Options.read(words, _OPTIONS)
    given = options.values
    if "--config" in given:
        options.cannot_tell("the file that --config names is not read", "Write its settings as flags.")
    else:
        _check_algorithm(options)
    target = given.get("--model-path") or next(iter(options.positional), None)
    serving = Serving(given.get(_DRAFT), given.get(_DRAFT_REVISION), target, given.get("--revision"))
    uses = [(feature, name) for name, feature in _NEWER_FLAGS.items() if name in given]
    uses += [("serve-command", "`sglang serve`")] if serve is not None else []
    return Command("sglang", serving, _flags(options, line), uses)


def _flags(options: Options, line: Line) -> Flags:
    return Flags(
        tp=options.number("--tp-size"),
        stages=options.number("--pp-size") or 1,
        draft_tokens=options.number(_STEPS),
        branches=options.number(_TOPK),
        context=options.number("--context-length"),
        allows_longer_context=line.variables.get(LONGER_CONTEXT, "").lower() in ("1", "true", "yes", "y"),
        dtype=None if (dtype := options.text("--dtype")) == "auto" else dtype,
        window=options.number(WINDOW),
        backend=options.text("--decode-attention-backend") or options.text("--attention-backend"),
        draft_backend=options.text(DRAFT_BACKEND),
        draft_quantisation=options.text(DRAFT_QUANTISATION) or options.text("--quantization"),
        remote_code="--trust-remote-code" in options.values,
        own_target_class=options.values.get("--model-impl", "auto") in ("auto", "sglang"),
        faults=tuple(options.faults),  # last, since reading a value may add one
    )


def _check_algorithm(options: Options) -> None:
    given, mend = options.values, f"Set {_ALGORITHM} EAGLE3."
    if _ALGORITHM not in given:
        options.faults.append(Issue("degrades", f"drafts nothing without {_ALGORITHM}", mend=mend))
    elif (algorithm := options.text(_ALGORITHM)) is not None and algorithm.upper() != "EAGLE3":
        reason = f"gives the draft no aux hidden states under the algorithm {clip(algorithm)}"
        options.faults.append(Issue("degrades", reason, mend=mend))
    if not given.get(_DRAFT):
        options.refuse("is given no draft", f"Set {_DRAFT} to the draft.")
    # It works out the number of tokens for a chain, and all three numbers if none is given.
    needed = (_STEPS, _TOPK) if given.get(_TOPK, "1") == "1" else (_STEPS, _TOPK, _TOKENS)
    if given.keys() & {_STEPS, _TOPK, _TOKENS} and (absent := [name for name in needed if name not in given]):
        options.refuse("raises if only some of the draft's three sizes are given", f"Set {listing(absent)} too.")
