"""Read SGLang's command line. This follows SGLang's cli/serve.py, srt/server_args.py and srt/arg_groups/."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from eagle3_spec.algorithms import algorithm_named
from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.engines.commandline import UNRESOLVED_WORDS, ServerInvocation, is_unresolved, show_safely
from eagle3_spec.engines.commandline.options import CONFIG_FILE, LORA_UNTESTED, NO_DRAFT, NO_TARGET, Options
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.sglang import (
    ALGORITHM,
    BLOCK_SIZE_FLAGS,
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
from eagle3_spec.facts.parsers import ParserFacts, load_parser
from eagle3_spec.wording import listing

_MODEL = "--model-path"
_ADAPTIVE = "--speculative-adaptive"
_REPLACEMENTS = {"-tp": "--tp-size", "--max-model-len": "--context-length"}
_REPLACEMENTS |= {"--speculative-config": f"{ALGORITHM} EAGLE3"}
# With these algorithms the server starts, but does not run the draft as EAGLE-3.
_SIMILAR_ALGORITHMS = ("EAGLE", "NEXTN", "STANDALONE")


def read(invocation: ServerInvocation, release: str) -> tuple[Serving, Flags]:
    """Return the models that the command serves and its flags, as this release parses them."""
    facts = load_parser("sglang", release)
    options = Options("sglang", facts.flags, replacements=_REPLACEMENTS, invocation=invocation)
    words = _preprocess_serve(options, facts) if invocation.program == "sglang serve" else list(invocation.words)
    file_words, other_words = options.split_off_config_file(words, partial(_config_file_words, options, facts))
    options.parse([*file_words, *other_words])  # a flag on the command line comes later, so it overrides the file
    options.check_config_file_was_read()
    options.check_overrides("--json-model-override-args")
    serving = Serving(
        draft=options.raw_allowing_typo(DRAFT),
        draft_revision=options.raw(DRAFT_REVISION),
        target=options.raw_allowing_typo(_MODEL),
        target_revision=options.raw("--revision"),
    )
    options.check_path("draft", serving.draft)
    options.check_path("target", serving.target)
    options.check_load_format("--load-format")
    options.check_load_format("--speculative-draft-load-format")
    algorithm = invocation.required_algorithm(options.text(ALGORITHM))
    _check_algorithm(options, algorithm)
    _check_lora(options, facts, algorithm)
    flags = _flags(options)
    if algorithm.name in BLOCK_SIZE_FLAGS:
        is_dflash = (options.text(ALGORITHM) or "").upper() == "DFLASH"  # SGLang also starts a DSpark draft this way
        flags = _with_block_size(options, flags, algorithm_named("dflash") if is_dflash else algorithm)
    if options.is_complete:
        if algorithm.name not in BLOCK_SIZE_FLAGS:
            _check_tree_size(options)
        if not serving.target:
            options.add_failure(NO_TARGET, f"Set {_MODEL} to the path of the target.")
        if not serving.draft:
            # Without an algorithm, the server still starts and serves the target alone.
            report = options.add_failure if options.has(ALGORITHM) else options.add_degradation
            report(NO_DRAFT, f"Set {DRAFT} to the path of the draft.")
    return serving, options.finish(flags)


def _preprocess_serve(options: Options, facts: ParserFacts) -> list[str]:
    """Handle the few arguments that `sglang serve` reads itself, and return the words for the server's parser."""
    if "serve-command" not in facts.behaviours:
        options.add_unsupported("does not have the command `sglang serve`", "Use `python -m sglang.launch_server`.")
    words = list(options.invocation.words)
    if "dry-run-flag" in facts.behaviours and "--dry-run" in words:
        options.add_parse_error("prints the command and exits", "Remove --dry-run.")
        words = [word for word in words if word != "--dry-run"]
    index = next((index for index, word in enumerate(words) if word.partition("=")[0] == "--model-type"), None)
    if "model-type-flag" in facts.behaviours and index is not None:
        del words[index : index + (1 if "=" in words[index] else 2)]
        options.unchecked.append("--model-type")
    if words and not words[0].startswith("-") and UNRESOLVED_WORDS not in words[0]:
        if "positional-model" in facts.behaviours:
            words.insert(0, _MODEL)
        elif not is_unresolved(words[0]):
            words.insert(0, _MODEL)  # so that the same mistake is not reported again as a missing model
            reason = "does not accept the model as a positional argument"
            options.add_unsupported(reason, f"Put {_MODEL} before the target.")
    model_flags = (_MODEL, "--model") if "short-model-flag" in facts.behaviours else (_MODEL,)
    if not any(word.partition("=")[0] in model_flags or is_unresolved(word[:1]) for word in words):
        fix = f"Pass {_MODEL} on the command line. Do not abbreviate it or put it in the {CONFIG_FILE} file."
        options.add_unsupported(f"does not find {_MODEL} after `sglang serve`", fix)
    return words


def _config_file_words(options: Options, facts: ParserFacts, settings: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in settings.items():
        name = f"--{key}"
        flag = facts.flags.get(name.replace("_", "-"))
        if name in facts.lists.get("refused-in-config", ()) and flag and not flag.removed:
            reason = f"does not accept {name} in a {CONFIG_FILE} file"
            options.add_unsupported(reason, f"Pass {name} on the command line.")
        elif isinstance(value, bool):
            is_switch = flag and flag.nargs == 0
            if "config-booleans" in facts.behaviours and not is_switch:
                yield from (name, str(value).lower())
            elif value:
                yield name
        elif isinstance(value, list):
            if value:
                yield from (name, *map(str, value))
        elif isinstance(value, dict) and "config-mappings" in facts.behaviours:
            yield from (name, json.dumps(value, ensure_ascii=False))
        else:
            yield from (name, str(value))


def _flags(options: Options) -> Flags:
    backend = options.text("--attention-backend")
    return Flags(
        tp=_draft_tp_size(options),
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
        uses_own_target_class=(options.text("--model-impl") or "auto") in ("auto", "sglang"),
    )


def _draft_tp_size(options: Options) -> int | None:
    """Return how many GPUs share one draft. With data-parallel attention, each group of GPUs holds a whole draft."""
    tp = options.number("--tp-size")
    groups = options.number("--attn-dp-size")
    if not groups:
        groups = options.number("--dp-size") if options.has("--enable-dp-attention") else 1
    return max(tp // (groups or tp), 1) if tp else None


def _with_block_size(options: Options, flags: Flags, algorithm: Algorithm) -> Flags:
    """Read the number of draft tokens for DFlash or DSpark, which SGLang drafts as one chain in one step."""
    size_flag = BLOCK_SIZE_FLAGS[algorithm.name]
    size = options.number(size_flag)
    verified = options.number(TOKENS)
    is_dflash = algorithm.name == "dflash"  # only DFlash's flag counts the anchor
    if options.number(STEPS) not in (None, 1):
        options.add_failure(f"runs {algorithm.a_draft} only with {STEPS} 1", f"Remove {STEPS}, and use {size_flag}.")
    if size and verified not in (None, size if is_dflash else size + 1):
        options.add_failure(f"rejects a {TOKENS} that does not fit {size_flag}", f"Remove {TOKENS}.")
    if verified == 1 or (is_dflash and size == 1):
        report = options.add_degradation if is_dflash else options.add_failure
        report("has no room for a draft token in a block of one token", f"Remove {TOKENS}, or raise {size_flag}.")
    draft_tokens = (size or verified or 1) - 1 if is_dflash else size
    return replace(flags, draft_tokens=draft_tokens or None, verified_tokens=verified, branches=1)


def _check_algorithm(options: Options, required: Algorithm) -> None:
    name = required.name.upper()
    fix = f"Set {ALGORITHM} {name}."
    if not options.has(ALGORITHM):
        if options.is_complete:
            options.add_degradation(f"does not use speculative decoding, because {ALGORITHM} is not set", fix)
        return
    algorithm = (options.text(ALGORITHM) or name).upper()
    if algorithm in _SIMILAR_ALGORITHMS and name == "EAGLE3":
        reason = f"does not pass the target's aux hidden states to the draft, because the algorithm is {algorithm}"
        options.add_degradation(reason, fix)
    elif (algorithm, name) == ("DFLASH", "DSPARK"):
        options.add_degradation("does not use a DSpark draft's Markov head with the algorithm DFLASH", fix)
    elif algorithm != name:
        options.add_failure(f"cannot run {required.a_draft} with the algorithm {show_safely(algorithm)}", fix)


def _check_lora(options: Options, facts: ParserFacts, algorithm: Algorithm) -> None:
    is_enabled = options.has("--enable-lora")
    adapters = options.lookup("--lora-paths")
    if not (is_enabled or adapters) or not options.has(ALGORITHM):
        return
    fix = "Use a later release, or merge the adapter into the target."
    if algorithm.name in BLOCK_SIZE_FLAGS:
        options.add_unknown(
            f"LoRA adapters have not been tested with {algorithm.a_draft}", "Merge the adapter into the target."
        )
    elif "refuses-lora" in facts.behaviours:
        options.add_failure("rejects LoRA adapters together with an EAGLE-3 draft", fix)
    elif "lora" not in facts.behaviours:
        options.add_unknown(LORA_UNTESTED, fix)
    elif options.has(_ADAPTIVE):
        options.add_failure(f"rejects LoRA adapters together with {_ADAPTIVE}", f"Remove {_ADAPTIVE}.")


def _check_tree_size(options: Options) -> None:
    """Check that the number of steps, the top-k and the number of draft tokens fit together.

    SGLang chooses all three if none is set. With a top-k of 1, it also works out the number of tokens.
    """
    steps, topk, tokens = map(options.number, (STEPS, TOPK, TOKENS))
    required = (STEPS, TOPK, TOKENS) if (topk or 1) > 1 else (STEPS, TOPK)
    missing = [name for name in required if not options.has(name) and not options.has(_ADAPTIVE)]
    if missing and any(map(options.has, (STEPS, TOPK, TOKENS))):
        reason = "crashes, because only some of the flags for the draft's steps, top-k and number of tokens are set"
        options.add_failure(reason, f"Set {listing(missing)} too.")
    elif steps and tokens and topk and topk > 1:
        tree_size = topk + (steps - 1) * topk**2 + 1  # the first step, each later step, and the root
        if tokens > tree_size:
            reason = f"cannot pick {tokens} draft tokens, because these steps and top-k give a tree of only {tree_size}"
            options.add_failure(reason, f"Set {TOKENS} to at most {tree_size}.")
