"""Read vLLM's command line. This follows vLLM's engine/arg_utils.py and config/speculative.py."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from eagle3_spec.engines.commandline import UNRESOLVED, ServerInvocation, is_unresolved, show_safely
from eagle3_spec.engines.commandline.options import LORA_UNTESTED, NO_DRAFT, NO_TARGET, VARIABLE_HINT, Options
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.vllm import CONFIG, LONGER_CONTEXT, RUNNER_VARIABLE, TP
from eagle3_spec.engines.vllm.arguments import MODEL_FIRST_HINT, collect_arguments, join_dotted_keys, normalise_flags
from eagle3_spec.facts.parsers import ParserFacts, load_parser
from eagle3_spec.wording import suggestion

_TOKENS = "num_speculative_tokens"
_BACKEND = "--attention-backend"
_BACKEND_VARIABLE = "VLLM_ATTENTION_BACKEND"
# The flags that each set one key of --speculative-config.
_SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": _TOKENS}
_CHECKED_KEYS = {*_SHORTHANDS.values(), "subfolder", "revision", "attention_backend", "kv_cache_dtype", "quantization"}
_CHECKED_KEYS |= {"tensor_parallel_size", "draft_tensor_parallel_size", "parallel_drafting"}
_EXAMPLE = f"""{CONFIG} '{{"method": "eagle3", "model": "DRAFT", "num_speculative_tokens": 3}}'"""
_REPLACEMENTS = {"--tp": TP, "--tp-size": TP, "--context-length": "--max-model-len", "--model-path": "--model"}
_REPLACEMENTS |= dict.fromkeys(("--speculative-model", "--num-speculative-tokens", "--speculative-algorithm"), _EXAMPLE)
_DRAFT_TP_HINT = "Remove that key. The draft then uses the target's tensor-parallel size."
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_JSON_STRING_OR_VARIABLE = re.compile(rf'(?P<string>"(?:[^"\\]|\\.)*")|{UNRESOLVED}[^\s,}}]*')


def read(invocation: ServerInvocation, release: str) -> tuple[Serving, Flags]:
    """Return the models that the command serves and its flags, as this release parses them."""
    facts = load_parser("vllm", release)
    options = Options("vllm", facts.flags, max_positionals=1, replacements=_REPLACEMENTS, invocation=invocation)
    words = collect_arguments(options, facts)
    options.parse(join_dotted_keys(normalise_flags(options, words)))
    if "--omni" in words:
        options.unsupported.clear()
        cause = "--omni passes the command to vLLM Omni, whose flags are not known"
        options.report_unreadable_flags(cause, "Remove --omni.")
    options.check_config_file_was_read()
    options.check_overrides("--hf-overrides")
    options.check_load_format("--load-format")
    target = _target(options)
    speculative = _speculative_config(options, facts)
    if invocation.verifier:  # `vllm serve DRAFT`, in which the draft's config names the target
        if "remote-verifier" in facts.behaviours and not _HUB_ID.fullmatch(invocation.verifier):
            reason = "supports `vllm serve DRAFT` only if the draft's config names its target by a Hugging Face Hub id"
            options.add_failure(reason, f"Serve the target, and name the draft in {CONFIG}.")
        if "speculators-settings" not in facts.behaviours:
            speculative = {}
    elif speculative is not None:
        if "subfolder" in facts.lists["speculative-config"]:
            _find_draft_in_subfolder(options, speculative, target)
        _check_draft(options, speculative, target)
    speculative = speculative or {}
    strings = {key: value for key, value in speculative.items() if isinstance(value, str)}
    serving = Serving(strings.get("model"), strings.get("revision"), target, options.raw("--revision"))
    flags = replace(_flags(options, facts, speculative), serves_draft_alone=bool(invocation.verifier))
    return serving, options.finish(flags)


def _target(options: Options) -> str | None:
    positional = next(iter(options.positionals), None)
    from_flag = options.raw("--model")
    is_module = options.invocation.program == "vllm module"
    target = (from_flag or positional) if is_module else (positional or from_flag)
    if is_module and positional and not from_flag and not is_unresolved(positional):
        reason = "ignores a positional model argument when it is started with `python -m`"
        options.add_failure(reason, "Put --model before the model.")
    elif is_module and is_unresolved(positional):
        options.unresolved_positions.append("that follows no flag")
    elif not target and options.is_complete:
        options.add_failure(f"{NO_TARGET}, so it serves its default model", MODEL_FIRST_HINT)
    options.check_path("target", target)
    return target


def _json_object(options: Options, name: str, text: str | None) -> dict[str, Any] | None:
    """Return the JSON object in a flag's value without its nulls, or None once a problem with it has been reported."""
    if not text or text == "None":
        return {}
    # Put quotes around each variable that is outside a string, so that the rest of the JSON can still be parsed.
    quoted = _JSON_STRING_OR_VARIABLE.sub(lambda match: match["string"] or f'"{match[0]}"', text)
    with suppress(ValueError, RecursionError):
        parsed = json.loads(quoted)
        if parsed is None:
            return {}
        if isinstance(parsed, dict) and not any(map(is_unresolved, parsed)):
            return {key: value for key, value in parsed.items() if value is not None}
        if not isinstance(parsed, dict) and not is_unresolved(text):
            options.add_failure(f"needs a JSON object for {name}", f"Write an object, as in {_EXAMPLE}.")
    if is_unresolved(text):
        options.report_unreadable_flags(f"{name} contains a variable, whose value is not known", VARIABLE_HINT)
    return None


def _speculative_config(options: Options, facts: ParserFacts) -> dict[str, Any] | None:
    """Return the settings from --speculative-config and its shorthand flags, or None if they cannot be read."""
    written = _json_object(options, CONFIG, options.raw_allowing_typo(CONFIG))
    if written is None:
        return None
    known_keys = facts.lists["speculative-config"]
    speculative = {}
    for written_key, value in list(written.items())[:100]:
        key = written_key.replace("-", "_")
        speculative[key] = value
        if key not in known_keys or (key != written_key and "dashed-keys" not in facts.behaviours):
            options.add_unsupported_key(CONFIG, written_key, known_keys)
        elif key not in _CHECKED_KEYS:
            options.unchecked.append(f"{CONFIG}.{key}")
    for flag, key in _SHORTHANDS.items():
        if (value := options.raw(flag)) is not None:
            if key in speculative:
                options.add_failure(f'rejects {flag} when {CONFIG} also sets "{key}"', f"Remove {flag}.")
            speculative[key] = value
    return speculative


def _find_draft_in_subfolder(options: Options, speculative: dict[str, Any], target: str | None) -> None:
    """Fill in a missing "model". vLLM uses a subfolder of the target, by default the one with the method's name."""
    subfolder = speculative.get("subfolder") or speculative.get("method")
    if "model" in speculative and "subfolder" in speculative:
        options.add_failure(f'rejects "subfolder" together with "model" in {CONFIG}', "Remove one of the two keys.")
    elif "model" not in speculative and target and subfolder:
        path = f"{target}/{subfolder}"
        if "subfolder" in speculative or os.path.lexists(path):
            speculative |= {"subfolder": subfolder, "model": path}
        elif not os.path.lexists(target) and subfolder == "eagle3":
            cause = "the command does not name a draft, and the target may have a draft in its subfolder eagle3"
            options.report_unreadable_flags(cause, f'Set "model" or "subfolder" in {CONFIG}.')


def _check_draft(options: Options, speculative: dict[str, Any], target: str | None) -> None:
    """Check that the settings name a draft, and make vLLM run that draft with its own method."""
    path = speculative.get("model")
    method = options.resolved("the method", speculative.get("method"))
    required = options.invocation.required_algorithm(method)
    hint = f'Set "method": "{required.name}" in {CONFIG}.'
    if "tensor_parallel_size" in speculative:
        options.add_failure(f'rejects "tensor_parallel_size" in {CONFIG}', _DRAFT_TP_HINT)
    if speculative.get("parallel_drafting") and required.name == "eagle3":  # the other methods ignore it
        cause = "parallel drafting needs a draft that was trained for it"
        options.add_unknown(cause, f'Remove "parallel_drafting" from {CONFIG}.')
    if method not in (None, required.name):
        options.add_failure(f"cannot run {required.a_draft} with the method {show_safely(str(method))}", hint)
    if not isinstance(path, str) or not path:
        if options.is_complete:
            _report_missing_draft(options, speculative, target)
        return
    options.check_path("draft", path)
    if "method" in speculative or required.name != "eagle3":  # vLLM recognises the other drafts by their class
        return
    if is_unresolved(path):
        options.add_unknown("vLLM guesses the method from the draft's path, and that path is not known", hint)
    elif "eagle-" in path.lower() or "eagle3" not in path.lower():
        guess = "eagle" if "eagle-" in path.lower() else "draft_model"
        options.add_failure(f"guesses from the draft's path that the method is {guess}, not eagle3", hint)


def _report_missing_draft(options: Options, speculative: Mapping[str, Any], target: str | None) -> None:
    if speculative:
        options.add_failure(NO_DRAFT, f'Set "model" in {CONFIG} to the path of the draft.')
    elif target and target.startswith(UNRESOLVED) and "/" not in target and not options.invocation.broken_line:
        cause = f"the command does not name a draft, and {show_safely(target)} may contain more flags"
        options.report_unreadable_flags(cause, VARIABLE_HINT)
    else:
        options.add_degradation(NO_DRAFT, "Add the flags that `eagle3-spec launch` prints.")


def _valid_backend(options: Options, facts: ParserFacts, setting: str, value: object) -> str | None:
    """Return the attention backend that a flag, key or variable selects, or None if vLLM chooses or rejects it."""
    name = str(options.resolved(setting, value) or "auto").upper()
    if name == "AUTO":
        return None
    if name not in facts.backends:
        fix = f"Correct or remove the backend's name.{suggestion(name[:100], facts.backends)}"
        options.add_unsupported(f"does not recognise the attention backend in {setting}", fix)
        return None
    return name


def _target_backend(options: Options, facts: ParserFacts) -> str | None:
    """Return the target's attention backend, which either of two flags or an environment variable can set."""
    config = _json_object(options, "--attention-config", options.raw("--attention-config")) or {}
    if config.keys() - {"backend"}:
        options.unchecked.append("the other keys of --attention-config")
    choices = {_BACKEND: options.text(_BACKEND), "--attention-config": config.get("backend")}
    if all(choices.values()):
        options.add_failure(f"rejects {_BACKEND} when --attention-config also sets a backend", f"Remove {_BACKEND}.")
    if "backend-variable" in facts.behaviours and (value := options.invocation.environment.get(_BACKEND_VARIABLE)):
        if facts.backends:
            choices[_BACKEND_VARIABLE] = value
        else:
            options.unchecked.append(_BACKEND_VARIABLE)
    return next((_valid_backend(options, facts, setting, value) for setting, value in choices.items() if value), None)


def _valid_cache_type(options: Options, facts: ParserFacts, setting: str, value: object) -> str | None:
    """Return the KV cache dtype that a flag or key selects, or None if it is not set or vLLM rejects it."""
    known_types = facts.lists["cache-types"]
    name = str(options.resolved(setting, value) or "auto")
    if name not in known_types:
        fix = f"Set {setting} to auto.{suggestion(name[:100], known_types)}"
        options.add_unsupported(f"rejects the value of {setting}", fix)
        return None
    return name if value else None


def _check_lora(options: Options, facts: ParserFacts, draft_tokens: int | None) -> None:
    if not options.has("--enable-lora"):
        return
    if "lora" not in facts.behaviours:
        options.add_unknown(LORA_UNTESTED, "Use a later release.")
    elif draft_tokens and (budget := options.number("--max-num-batched-tokens")):
        needed = (options.number("--max-num-seqs") or 0) * (draft_tokens + 1)
        if budget < needed:
            reason = "rejects LoRA if --max-num-batched-tokens is below --max-num-seqs × (num_speculative_tokens + 1)"
            options.add_failure(reason, f"Set --max-num-batched-tokens to at least {needed}, or lower --max-num-seqs.")


def _flags(options: Options, facts: ParserFacts, speculative: Mapping[str, Any]) -> Flags:
    tp = options.number(TP)
    draft_tokens = options.positive_integer(f"{CONFIG}.{_TOKENS}", speculative.get(_TOKENS))
    draft_tp_key = "draft_tensor_parallel_size"
    draft_tp = options.positive_integer(f"{CONFIG}.{draft_tp_key}", speculative.get(draft_tp_key))
    is_tp_known = options.is_complete and not is_unresolved(options.raw(TP))
    if is_tp_known and draft_tp not in (None, 1, tp or 1):
        reason = f"rejects a {draft_tp_key} that is neither 1 nor the target's tensor-parallel size"
        options.add_failure(reason, _DRAFT_TP_HINT)
    _check_lora(options, facts, draft_tokens)
    draft_quantisation = options.resolved("quantization", speculative.get("quantization"))
    has_automatic_context = (options.raw("--max-model-len") or "").lower() in ("auto", "-1")
    assumption = "The model in the command could not be read, so eagle3-spec assumes that it is this draft"
    return Flags(
        remarks=(assumption,) if options.invocation.assumes_draft else (),
        tp=tp,
        stages=options.number("--pipeline-parallel-size") or 1,
        draft_tokens=draft_tokens,
        context=None if has_automatic_context else options.number("--max-model-len"),
        allows_longer_context=options.env_enabled(LONGER_CONTEXT),
        dtype=options.dtype(),
        backend=_target_backend(options, facts),
        draft_backend=_valid_backend(options, facts, "attention_backend", speculative.get("attention_backend")),
        cache_type=_valid_cache_type(options, facts, "--kv-cache-dtype", options.raw("--kv-cache-dtype")),
        draft_cache_type=_valid_cache_type(options, facts, "kv_cache_dtype", speculative.get("kv_cache_dtype")),
        # --quantization is only partly checked, so it is read without marking it as checked.
        quantisation=next(iter(options.values.get("quantization", ())), None),
        draft_quantisation=None if draft_quantisation is None else str(draft_quantisation),
        runner={"0": "V1", "1": "V2"}.get(options.invocation.environment.get(RUNNER_VARIABLE, "")),
        remote_code=options.has("--trust-remote-code"),
        uses_own_target_class=(options.text("--model-impl") or "auto") in ("auto", "vllm"),
    )
