"""Read vLLM's command line. From utils/argparse_utils.py, engine/arg_utils.py and config/speculative.py."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from eagle3_spec.engines.commandline import ServerInvocation
from eagle3_spec.engines.commandline.options import CONFIG as CONFIG_FILE
from eagle3_spec.engines.commandline.options import WRITE_VALUE, Options
from eagle3_spec.engines.commandline.parsing import Parsed
from eagle3_spec.engines.commandline.unresolved import UNRESOLVED, is_unresolved, shown_value
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.vllm import CONFIG, LONGER_CONTEXT, RUNNER, TP
from eagle3_spec.facts.parsers import Parser, load_parser
from eagle3_spec.wording import suggestion

_TOKENS, _BACKEND = "num_speculative_tokens", "--attention-backend"
_SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": _TOKENS}
_CHECKED_KEYS = {*_SHORTHANDS.values(), "subfolder", "revision", "attention_backend", "kv_cache_dtype", "quantization"}
_CHECKED_KEYS |= {"tensor_parallel_size", "draft_tensor_parallel_size", "parallel_drafting"}
_EXAMPLE = f"""{CONFIG} '{{"method": "eagle3", "model": "DRAFT", "num_speculative_tokens": 3}}'"""
_ADVICE = {"--tp": TP, "--tp-size": TP, "--context-length": "--max-model-len", "--model-path": "--model"}
_ADVICE |= dict.fromkeys(("--speculative-model", "--num-speculative-tokens", "--speculative-algorithm"), _EXAMPLE)
_MODEL_FIRST = "Write the model straight after `vllm serve`."
_SET_METHOD = f'Set "method": "eagle3" in {CONFIG}.'
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def read(line: ServerInvocation, release: str) -> tuple[Serving, Flags]:
    parser = load_parser("vllm", release)
    options = Options(line, Parsed("vllm", parser.flags, max_positionals=1, advice=_ADVICE))
    words = _with_config(options, parser, _with_model_first(options, parser))
    options.parsed.parse(_with_dotted_keys_joined(_normalised(options, words)))
    if "--omni" in words:
        options.parsed.unsupported.clear()
        options.add_unknown_flags("--omni hands the command to vLLM Omni, whose flags are not known", "Drop --omni.")
    options.check_config_was_read()
    options.check_overrides("--hf-overrides")
    options.check_load_format("--load-format")
    target, settings = _target(options), _settings(options, parser)
    if line.verifier:
        _check_verifier(options, parser)
        settings = settings if "speculators-settings" in parser.behaviours else {}
    elif settings is not None:
        if "subfolder" in parser.lists["speculative-config"]:
            _find_subfolder(options, settings, target)
        _check_draft(options, settings, target)
    settings = settings or {}
    draft, revision = (value if isinstance(value := settings.get(key), str) else None for key in ("model", "revision"))
    serving = Serving(draft, revision, target, options.raw("--revision"))
    return serving, options.finish(_flags(options, parser, settings))


def _with_model_first(options: Options, parser: Parser) -> list[str]:
    """`vllm serve` turns --model into its positional argument."""
    words = list(options.line.words)
    if options.line.program != "vllm serve":
        return words
    index = next((index for index, word in enumerate(words) if re.match("--model(=.|$)", word)), None)
    if index is not None and "model-flag" not in parser.behaviours:
        if "--model" in words:
            options.add_unsupported("refuses --model in `vllm serve`", _MODEL_FIRST)
    elif index is not None and words[index:] != ["--model"]:
        flag = words.pop(index)
        words.insert(0, flag.partition("=")[2] or words.pop(index))
    names = {word.partition("=")[0].replace("_", "-") for word in words}
    is_late = "--served-model-name" in names and CONFIG_FILE not in names and words[0].startswith("-")
    if is_late and "model-after-served-name" not in parser.behaviours:
        options.add_unsupported("needs the model as its first argument if --served-model-name is given", _MODEL_FIRST)
    return words


def _with_config(options: Options, parser: Parser, words: list[str]) -> list[str]:
    """The file's arguments go after the model and before the rest, so a flag in the line wins."""
    from_file, rest = options.with_config(words, partial(_config_words, options, parser))
    model = [word for word in words[:1] if not word.startswith("-")]
    if from_file and options.line.program == "vllm serve" and not model and "--model" not in from_file:
        options.add_parse_error(f"needs the model as its first argument, or in the {CONFIG_FILE} file", _MODEL_FIRST)
    return [*model, *from_file, *rest[len(model) :]]


def _config_words(options: Options, parser: Parser, settings: Mapping[Any, Any]) -> Iterator[str]:
    if not settings:
        options.add_parse_error(f"crashes on an empty {CONFIG_FILE} file", f"Drop {CONFIG_FILE}.")
    for key, value in settings.items():
        if value is not False and value != []:
            yield f"--{key}"
        if isinstance(value, dict):
            if "config-mappings" not in parser.behaviours:
                options.add_unsupported(
                    f"takes no nested mapping in the {CONFIG_FILE} file", "Write it as JSON in single quotes."
                )
            yield json.dumps(value, ensure_ascii=False)
        elif not isinstance(value, bool):
            yield from map(str, value if isinstance(value, list) else [value])


def _normalised(options: Options, words: list[str]) -> Iterator[str]:
    """Turn underscores in a flag's name into dashes, and -O3 into the flag that it stands for."""
    level = "--optimization-level" if "--optimization-level" in options.parsed.flags else "-O.level"
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if name := re.match(r"--[^.=]*", word):
            yield name[0].replace("_", "-") + word[name.end() :]
        elif re.match(r"-O[^.]", word):
            yield from (level, word[2:].removeprefix("="))
        elif word.startswith("-O.") and "-O" not in options.parsed.flags:
            yield word.replace("-O", "-cc", 1)
        else:
            yield level if word == "-O" and following in ("0", "1", "2", "3") else word


def _with_dotted_keys_joined(words: Iterator[str]) -> list[str]:
    """Turn --flag.key value into JSON. That JSON is appended last, so it overrides other JSON for the same flag."""
    plain: list[str] = []
    mappings: dict[str, dict[str, Any]] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not re.match(r"--?[A-Za-z][\w-]*\.", name):
            plain.append(word)
            continue
        flag, *parents, key = name.removesuffix("+").split(".")
        if (value := text if equals else next(words, None)) is None:
            return [*plain, flag]
        mapping = mappings.setdefault(flag, {})
        for parent in parents:
            mapping[parent] = mapping[parent] if isinstance(mapping.get(parent), dict) else {}
            mapping = mapping[parent]
        mapping[key] = value.split(",") if name.endswith("+") else value
        with suppress(ValueError, RecursionError):
            mapping[key] = mapping[key] if name.endswith("+") else json.loads(value)
    return [*plain, *(word for flag, keys in mappings.items() for word in (flag, json.dumps(keys, ensure_ascii=False)))]


def _target(options: Options) -> str | None:
    positional, flagged = next(iter(options.parsed.positional), None), options.raw("--model")
    is_module = options.line.program == "vllm module"
    target = (flagged or positional) if is_module else (positional or flagged)
    if is_module and positional and not flagged and not is_unresolved(positional):
        options.add_failure("ignores a positional model argument when it is started with `python -m`", "Add --model.")
    elif is_module and is_unresolved(positional):
        options.parsed.unresolved.append("that follows no flag")
    elif not target and options.is_complete:
        options.add_failure("is given no target, and serves its default model", _MODEL_FIRST)
    options.check_path("target", target)
    return target


def _json_object(options: Options, name: str, text: str | None) -> dict[str, Any] | None:
    """None if it cannot be read, which is then reported. A variable in the place of a value becomes a string."""
    quoted = re.sub(
        rf'("(?:[^"\\]|\\.)*")|{UNRESOLVED}[^\s,}}]*', lambda found: found[1] or f'"{found[0]}"', text or "null"
    )
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(quoted.replace("None", "null") if text == "None" else quoted), dict | None):
            if not any(map(is_unresolved, value or {})):
                return {key: item for key, item in (value or {}).items() if item is not None}
        elif not is_unresolved(text):
            options.add_failure(f"needs a JSON object for {name}", f"Write it as in {_EXAMPLE}.")
    if is_unresolved(text):
        options.add_unknown_flags(f"{name} holds a variable, whose value is not known", WRITE_VALUE)
    return None


def _settings(options: Options, parser: Parser) -> dict[str, Any] | None:
    """The keys of --speculative-config. None if they cannot be read."""
    if (given := _json_object(options, CONFIG, options.value_allowing_typo(CONFIG))) is None:
        return None
    known, settings = parser.lists["speculative-config"], {}
    for key, value in list(given.items())[:100]:
        settings[name := key.replace("-", "_")] = value
        if name not in known or (name != key and "dashed-keys" not in parser.behaviours):
            options.parsed.add_unsupported_key(CONFIG, key, known)
        elif name not in _CHECKED_KEYS:
            options.unchecked_keys.append(f"{CONFIG}.{name}")
    for flag, key in _SHORTHANDS.items():
        if (value := options.raw(flag)) is not None:
            if key in settings:
                options.add_failure(f"refuses {flag} beside the same setting in {CONFIG}", f"Drop {flag}.")
            settings[key] = value
    return settings


def _find_subfolder(options: Options, settings: dict[str, Any], target: str | None) -> None:
    """Without a model, the draft lies in a subfolder of the target, by default the one named after the method."""
    if "model" in settings and "subfolder" in settings:
        options.add_failure('refuses "subfolder" together with "model"', "Drop one of them.")
    elif "model" not in settings and target and (folder := settings.get("subfolder") or settings.get("method")):
        path, is_local = f"{target}/{folder}", os.path.lexists(target)
        if "subfolder" in settings or os.path.lexists(path):
            settings |= {"subfolder": folder, "model": path}
        elif not is_local and folder == "eagle3":
            cause = "the command names no draft, and the target may hold one in its subfolder eagle3"
            options.add_unknown_flags(cause, f'Set "model" or "subfolder" in {CONFIG}.')


def _check_draft(options: Options, settings: dict[str, Any], target: str | None) -> None:
    path, method = settings.get("model"), options.if_resolved("the method", settings.get("method"))
    if "tensor_parallel_size" in settings:
        options.add_failure(
            f'refuses "tensor_parallel_size" in {CONFIG}', "Drop it. The draft is split as the target is."
        )
    if settings.get("parallel_drafting"):
        options.add_unknown("parallel drafting needs a draft that was trained for it", "Drop parallel_drafting.")
    if method not in (None, "eagle3"):
        options.add_failure(f"does not run an EAGLE-3 draft under the method {shown_value(str(method))}", _SET_METHOD)
    if not isinstance(path, str) or not path:
        _report_missing_draft(options, bool(settings), target)
        return
    options.check_path("draft", path)
    if "method" not in settings and is_unresolved(path):
        options.add_unknown("it guesses the method from the draft's path, whose value is not known", _SET_METHOD)
    elif "method" not in settings and ("eagle-" in path.lower() or "eagle3" not in path.lower()):
        guess = "eagle" if "eagle-" in path.lower() else "draft_model"
        options.add_failure(f"guesses the method {guess} from the draft's path", _SET_METHOD)


def _report_missing_draft(options: Options, has_settings: bool, target: str | None) -> None:
    if not options.is_complete:
        return
    if has_settings:
        options.add_failure("is given no draft", f'Set "model" in {CONFIG} to the draft.')
    elif target and target.startswith(UNRESOLVED) and "/" not in target and not options.line.broken:
        options.add_unknown_flags(
            f"the command names no draft, and {shown_value(target)} may hold any flags", WRITE_VALUE
        )
    else:
        options.add_degradation("is given no draft", "Add the flags that `eagle3-spec launch` prints.")


def _check_verifier(options: Options, parser: Parser) -> None:
    if "remote-verifier" in parser.behaviours and not _HUB_ID.fullmatch(options.line.verifier or ""):
        reason = "supports `vllm serve DRAFT` only if the draft's config gives its target as a Hub id"
        options.add_failure(reason, f"Serve the target, and name the draft in {CONFIG}.")


def _backend(options: Options, parser: Parser, place: str, value: object) -> str | None:
    if (name := str(options.if_resolved(place, value) or "auto").upper()) == "AUTO":
        return None
    if name not in parser.backends:
        close = suggestion(name[:100], parser.backends)
        options.add_unsupported(f"does not know the attention backend in {place}", f"Drop it, or correct it.{close}")
    return name if name in parser.backends else None


def _target_backend(options: Options, parser: Parser) -> str | None:
    config = _json_object(options, "--attention-config", options.raw("--attention-config")) or {}
    options.unchecked_keys += ["the other keys of --attention-config"] if config.keys() - {"backend"} else []
    places = {_BACKEND: options.text(_BACKEND), "--attention-config": config.get("backend")}
    if all(places.values()):
        options.add_failure(f"refuses {_BACKEND} beside a backend in --attention-config", f"Drop {_BACKEND}.")
    variable = "VLLM_ATTENTION_BACKEND"
    if "backend-variable" in parser.behaviours and (value := options.line.environment.get(variable)):
        if parser.backends:
            places[variable] = value
        else:
            options.unchecked_keys.append(variable)
    return next((_backend(options, parser, place, value) for place, value in places.items() if value), None)


def _cache_type(options: Options, parser: Parser, place: str, value: object) -> str | None:
    known, name = parser.lists["cache-types"], str(options.if_resolved(place, value) or "auto")
    if name not in known:
        options.add_unsupported(f"rejects the value of {place}", f"Set it to auto.{suggestion(name[:100], known)}")
    return name if name in known and value else None


def _check_lora(options: Options, parser: Parser, tokens: int | None) -> None:
    if not options.has("--enable-lora"):
        return
    if "lora" not in parser.behaviours:
        options.add_unknown("it is not known to serve LoRA adapters together with a draft", "Use a later release.")
    elif tokens and (budget := options.number("--max-num-batched-tokens")):
        needed = (options.number("--max-num-seqs") or 0) * (tokens + 1)
        if budget < needed:
            reason = "rejects LoRA if --max-num-batched-tokens is below --max-num-seqs × (num_speculative_tokens + 1)"
            options.add_failure(reason, f"Set --max-num-batched-tokens to at least {needed}, or lower --max-num-seqs.")


def _flags(options: Options, parser: Parser, settings: Mapping[str, Any]) -> Flags:
    tp, tokens = options.number(TP), options.positive(f"{CONFIG}.{_TOKENS}", settings.get(_TOKENS))
    draft_tp = options.positive(f"{CONFIG}.draft_tensor_parallel_size", settings.get("draft_tensor_parallel_size"))
    if draft_tp not in (None, 1, tp or 1) and options.is_complete and not is_unresolved(options.raw(TP)):
        reason = "refuses a draft_tensor_parallel_size other than 1 or the target's"
        options.add_failure(reason, "Drop that key. The draft is split as the target is in any case.")
    _check_lora(options, parser, tokens)
    quantisation = options.if_resolved("quantization", settings.get("quantization"))
    has_length = (options.raw("--max-model-len") or "").lower() not in ("auto", "-1")
    assumption = "The command's model could not be read, so eagle3-spec assumes that its path points to this draft"
    return Flags(
        remarks=(assumption,) if options.line.assumes_draft else (),
        tp=tp,
        stages=options.number("--pipeline-parallel-size") or 1,
        draft_tokens=tokens,
        context=options.number("--max-model-len") if has_length else None,
        allows_longer_context=options.env_enabled(LONGER_CONTEXT),
        dtype=options.dtype(),
        backend=_target_backend(options, parser),
        draft_backend=_backend(options, parser, "attention_backend", settings.get("attention_backend")),
        cache_type=_cache_type(options, parser, "--kv-cache-dtype", options.raw("--kv-cache-dtype")),
        draft_cache_type=_cache_type(options, parser, "kv_cache_dtype", settings.get("kv_cache_dtype")),
        quantisation=next(iter(options.parsed.values.get("quantization", ())), None),
        draft_quantisation=None if quantisation is None else str(quantisation),
        runner={"0": "V1", "1": "V2"}.get(options.line.environment.get(RUNNER, "")),
        remote_code=options.has("--trust-remote-code"),
        own_target_class=(options.text("--model-impl") or "auto") in ("auto", "vllm"),
    )
