"""Read SGLang's command line. From cli/serve.py, srt/server_args.py and srt/arg_groups/."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from eagle3_spec.engines.commandline import ServerInvocation
from eagle3_spec.engines.commandline.options import CONFIG, Options
from eagle3_spec.engines.commandline.parsing import Parsed
from eagle3_spec.engines.commandline.unresolved import UNRESOLVED_WORDS, is_unresolved, shown_value
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.sglang import (
    ALGORITHM,
    DRAFT,
    DRAFT_BACKEND,
    DRAFT_CACHE_TYPE,
    DRAFT_QUANTISATION,
    DRAFT_REVISION,
    LONGER_CONTEXT,
    STEPS,
    TOKENS,
    TOPK,
    WINDOW,
)
from eagle3_spec.facts.parsers import Flag, Parser, load_parser
from eagle3_spec.wording import listing

_MODEL, _ADAPTIVE = "--model-path", "--speculative-adaptive"
_ADVICE = {"-tp": "--tp-size", "--max-model-len": "--context-length", "--speculative-config": f"{ALGORITHM} EAGLE3"}
_OTHER_ALGORITHMS = ("EAGLE", "NEXTN", "STANDALONE")


def read(line: ServerInvocation, release: str) -> tuple[Serving, Flags]:
    parser = load_parser("sglang", release)
    options = Options(line, Parsed("sglang", parser.flags, advice=_ADVICE))
    words = _after_serve(options, parser) if line.program == "sglang serve" else list(line.words)
    from_file, rest = options.with_config(words, partial(_config_words, options, parser))
    options.parsed.parse([*from_file, *rest])  # a flag in the line comes later, and so wins
    options.check_config_was_read()
    options.check_overrides("--json-model-override-args")
    serving = Serving(
        options.value_allowing_typo(DRAFT),
        options.raw(DRAFT_REVISION),
        options.value_allowing_typo(_MODEL),
        options.raw("--revision"),
    )
    options.check_path("draft", serving.draft)
    options.check_path("target", serving.target)
    options.check_load_format("--load-format")
    options.check_load_format("--speculative-draft-load-format")
    _check_algorithm(options)
    _check_lora(options, parser)
    if options.is_complete:
        _check_sizes(options)
        if not serving.target:
            options.add_failure("is given no target", f"Set {_MODEL}.")
        if not serving.draft:
            report = options.add_failure if options.has(ALGORITHM) else options.add_degradation
            report("is given no draft", f"Set {DRAFT} to the draft.")
    return serving, options.finish(_flags(options))


def _after_serve(options: Options, parser: Parser) -> list[str]:
    """`sglang serve` handles a few arguments itself, and passes the rest to the server's parser."""
    if "serve-command" not in parser.behaviours:
        options.add_unsupported("has no `sglang serve`", "Write `python -m sglang.launch_server`.")
    words = list(options.line.words)
    if "dry-run-flag" in parser.behaviours and "--dry-run" in words:
        options.add_parse_error("prints the command and exits", "Drop --dry-run.")
        words = [word for word in words if word != "--dry-run"]
    index = next((index for index, word in enumerate(words) if word.partition("=")[0] == "--model-type"), None)
    if "model-type-flag" in parser.behaviours and index is not None:
        del words[index : index + (1 if "=" in words[index] else 2)]
        options.unchecked_keys.append("--model-type")
    if words and not words[0].startswith("-") and UNRESOLVED_WORDS not in words[0]:
        if "positional-model" in parser.behaviours or not is_unresolved(words[0]):
            words.insert(0, _MODEL)
        if "positional-model" not in parser.behaviours and words[0] == _MODEL:
            options.add_unsupported(
                "does not accept the model as a positional argument", f"Write {_MODEL} before the target."
            )
    names = [_MODEL, *["--model"] * ("short-model-flag" in parser.behaviours)]
    if not any(word.partition("=")[0] in names or is_unresolved(word[:1]) for word in words):
        fix = f"Pass {_MODEL} on the command line. Do not abbreviate it or put it in the {CONFIG} file."
        options.add_unsupported(f"does not find {_MODEL} after `sglang serve`", fix)
    return words


def _config_words(options: Options, parser: Parser, settings: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in settings.items():
        name = f"--{key}"
        flag: Flag | None = parser.flags.get(name.replace("_", "-"))
        if name in parser.lists.get("refused-in-config", ()) and flag and not flag.removed:
            options.add_unsupported(f"does not take {name} from a {CONFIG} file", f"Pass {name} on the command line.")
        elif isinstance(value, bool):
            takes_value = "config-booleans" in parser.behaviours and not (flag and flag.values == 0)
            yield from [name, str(value).lower()] if takes_value else [name] * value
        elif isinstance(value, list):
            yield from [name, *map(str, value)] if value else []
        elif isinstance(value, dict) and "config-mappings" in parser.behaviours:
            yield from (name, json.dumps(value, ensure_ascii=False))
        else:
            yield from (name, str(value))


def _flags(options: Options) -> Flags:
    backend = options.text("--attention-backend")
    return Flags(
        tp=_attention_split(options),
        stages=options.number("--pp-size") or 1,
        draft_tokens=options.number(STEPS),
        branches=options.number(TOPK) or (1 if options.has(_ADAPTIVE) else None),
        context=options.number("--context-length"),
        allows_longer_context=options.env_enabled(LONGER_CONTEXT),
        dtype=options.dtype(),
        window=options.number(WINDOW),
        backend=options.text("--decode-attention-backend") or backend,
        prefill_backend=options.text("--prefill-attention-backend") or backend,
        draft_backend=options.text(DRAFT_BACKEND),
        cache_type=options.text("--kv-cache-dtype"),
        draft_cache_type=options.text(DRAFT_CACHE_TYPE),
        draft_quantisation=options.text(DRAFT_QUANTISATION) or options.text("--quantization"),
        remote_code=options.has("--trust-remote-code"),
        own_target_class=(options.text("--model-impl") or "auto") in ("auto", "sglang"),
    )


def _attention_split(options: Options) -> int | None:
    """Under data-parallel attention, each group of GPUs holds a whole draft."""
    tp, groups = options.number("--tp-size"), options.number("--attn-dp-size")
    groups = groups or (options.number("--dp-size") if options.has("--enable-dp-attention") else 1)
    return max(tp // (groups or tp), 1) if tp else None


def _check_algorithm(options: Options) -> None:
    fix = f"Set {ALGORITHM} EAGLE3."
    if not options.has(ALGORITHM):
        if options.is_complete:
            options.add_degradation(f"drafts nothing without {ALGORITHM}", fix)
    elif (algorithm := (options.text(ALGORITHM) or "EAGLE3").upper()) in _OTHER_ALGORITHMS:
        options.add_degradation(f"gives the draft no aux hidden states under the algorithm {algorithm}", fix)
    elif algorithm != "EAGLE3":
        options.add_failure(f"runs no EAGLE-3 draft under the algorithm {shown_value(algorithm)}", fix)


def _check_lora(options: Options, parser: Parser) -> None:
    if not any([options.has("--enable-lora"), options.values("--lora-paths")]) or not options.has(ALGORITHM):
        return
    fix = "Use a later release, or merge the adapter into the target."
    if "refuses-lora" in parser.behaviours:
        options.add_failure("refuses LoRA adapters together with an EAGLE-3 draft", fix)
    elif "lora" not in parser.behaviours:
        options.add_unknown("it is not known to serve LoRA adapters together with a draft", fix)
    elif options.has(_ADAPTIVE):
        options.add_failure(f"refuses LoRA adapters together with {_ADAPTIVE}", f"Drop {_ADAPTIVE}.")


def _check_sizes(options: Options) -> None:
    """SGLang works out the number of tokens for a chain, and all three numbers if none is given."""
    steps, topk, tokens = map(options.number, (STEPS, TOPK, TOKENS))
    needed = (STEPS, TOPK, TOKENS) if (topk or 1) > 1 else (STEPS, TOPK)
    absent = [name for name in needed if not options.has(name) and not options.has(_ADAPTIVE)]
    if absent and any(map(options.has, (STEPS, TOPK, TOKENS))):
        reason = "crashes if only some of the steps, the top-k and the number of draft tokens are given"
        options.add_failure(reason, f"Set {listing(absent)} too.")
    elif steps and tokens and topk and topk > 1 and tokens > (most := topk + (steps - 1) * topk**2 + 1):
        options.add_failure(
            f"cannot pick {tokens} draft tokens from a tree of {most}", f"Set {TOKENS} to at most {most}."
        )
