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
_OVERRIDES, _ADAPTIVE = "--json-model-override-args", "--speculative-adaptive"
_NEWER_FLAGS = {DRAFT_BACKEND: "draft-backend-flag", DRAFT_QUANTISATION: "draft-quantisation", WINDOW: "window-flag"}
_OPTIONS = {
    "--model-path": ("--model",),
    _DRAFT: ("--speculative-draft-model", "--speculative-draft"),
    "--tp-size": ("--tensor-parallel-size",),
    "--dp-size": ("--data-parallel-size",),
    "--attn-dp-size": ("--attention-data-parallel-size",),
    "--pp-size": ("--pipeline-parallel-size",),
    **dict.fromkeys((_ALGORITHM, _DRAFT_REVISION, _STEPS, _TOPK, _TOKENS, *_NEWER_FLAGS), ()),
    **dict.fromkeys(("--revision", "--context-length", "--dtype", "--quantization", "--trust-remote-code"), ()),
    **dict.fromkeys(("--attention-backend", "--decode-attention-backend", "--model-impl", "--config"), ()),
    **dict.fromkeys((_OVERRIDES, _ADAPTIVE, "--enable-dp-attention"), ()),
}
_MISTAKES = {name[:2] + name[2:].replace("-", "_"): name for name in _OPTIONS if "-" in name[2:]}
_MISTAKES |= {"-tp": "--tp-size", "--max-model-len": "--context-length", "--speculative-config": f"{_ALGORITHM} EAGLE3"}
_OTHER_ALGORITHMS = ("EAGLE", "NEXTN", "STANDALONE")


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
    if (words := line.after(r"sglang\.launch_server") if serve is None else serve) is None:
        return None
    options = Options.read(words, _OPTIONS)
    given = options.values
    target = given.get("--model-path") or next(iter(options.positional), None)
    options.check_reach(target, _OVERRIDES)
    options.refuse_mistakes(_MISTAKES)
    if options.is_complete:
        _check_algorithm(options)
        _check_sizes(options)
    serving = Serving(given.get(_DRAFT), given.get(_DRAFT_REVISION), target, given.get("--revision"))
    uses = [(feature, name) for name, feature in _NEWER_FLAGS.items() if name in given]
    uses += [("serve-command", "`sglang serve`")] if serve is not None else []
    uses += [("positional-model", "target without --model-path")] if target and "--model-path" not in given else []
    return Command("sglang", serving, _flags(options, line), uses, line.image_version("sglang"))


def _flags(options: Options, line: Line) -> Flags:
    return Flags(
        tp=_attention_split(options),
        stages=options.number("--pp-size") or 1,
        draft_tokens=options.number(_STEPS),
        branches=options.number(_TOPK) or (1 if _ADAPTIVE in options.values else None),
        context=options.number("--context-length"),
        allows_longer_context=options.switch(line, LONGER_CONTEXT),
        dtype=options.dtype(),
        window=options.number(WINDOW),
        backend=options.text("--decode-attention-backend") or options.text("--attention-backend"),
        draft_backend=options.text(DRAFT_BACKEND),
        draft_quantisation=options.text(DRAFT_QUANTISATION) or options.text("--quantization"),
        remote_code="--trust-remote-code" in options.values,
        own_target_class=options.values.get("--model-impl", "auto") in ("auto", "sglang"),
        is_complete=options.is_complete,
        faults=tuple(dict.fromkeys(options.faults)),  # last, since reading a value may add one
    )


def _attention_split(options: Options) -> int | None:
    """Under data-parallel attention, each group of GPUs holds a whole draft."""
    tp, groups = options.number("--tp-size"), options.number("--attn-dp-size")
    groups = groups or (options.number("--dp-size") if "--enable-dp-attention" in options.values else 1)
    return max(tp // (groups or tp), 1) if tp else None


def _check_algorithm(options: Options) -> None:
    given, mend = options.values, f"Set {_ALGORITHM} EAGLE3."
    if _ALGORITHM not in given:
        options.faults.append(Issue("degrades", f"drafts nothing without {_ALGORITHM}", mend=mend))
    elif (algorithm := (options.text(_ALGORITHM) or "EAGLE3").upper()) in _OTHER_ALGORITHMS:
        reason = f"gives the draft no aux hidden states under the algorithm {algorithm}"
        options.faults.append(Issue("degrades", reason, mend=mend))
    elif algorithm != "EAGLE3":
        options.refuse(f"runs no EAGLE-3 draft under the algorithm {clip(algorithm)}", mend)
    if not given.get(_DRAFT):
        options.refuse("is given no draft", f"Set {_DRAFT} to the draft.")


def _check_sizes(options: Options) -> None:
    """It works out the number of tokens for a chain, and all three numbers if none is given."""
    given, (steps, topk, tokens) = options.values, map(options.number, (_STEPS, _TOPK, _TOKENS))
    needed = (_STEPS, _TOPK) if given.get(_TOPK, "1") == "1" else (_STEPS, _TOPK, _TOKENS)
    absent = [name for name in needed if name not in given and _ADAPTIVE not in given]
    if absent and given.keys() & {_STEPS, _TOPK, _TOKENS}:
        reason = "raises if only some of the steps, the top-k and the number of draft tokens are given"
        options.refuse(reason, f"Set {listing(absent)} too.")
    elif steps and tokens and topk and topk > 1 and tokens > (most := topk + (steps - 1) * topk**2 + 1):
        options.refuse(f"cannot pick {tokens} draft tokens from a tree of {most}", f"Set {_TOKENS} to at most {most}.")
