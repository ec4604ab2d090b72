"""Rewrite vLLM's arguments as its FlexibleArgumentParser does before it calls argparse.

This follows vLLM's utils/argparse_utils.py.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from eagle3_spec.engines.commandline.options import CONFIG_FILE, Options
from eagle3_spec.facts.parsers import Parser

MODEL_FIRST_HINT = "Put the model directly after `vllm serve`."


def collect_arguments(options: Options, parser: Parser) -> list[str]:
    """Return the arguments from the command line and the --config file, in the order in which vLLM parses them."""
    words = list(options.invocation.words)
    if options.invocation.program == "vllm serve":
        _move_model_to_front(options, parser, words)
    return _insert_config_file(options, parser, words)


def normalise_arguments(options: Options, words: list[str]) -> list[str]:
    """Rewrite the forms of flags that only vLLM understands into forms that argparse understands."""
    return _join_dotted_keys(_normalise_flags(options, words))


def _move_model_to_front(options: Options, parser: Parser, words: list[str]) -> None:
    """Turn --model into the positional argument of `vllm serve`, in the releases that allow this."""
    index = next((index for index, word in enumerate(words) if re.match("--model(=.|$)", word)), None)
    if "model-flag" not in parser.behaviours:
        if "--model" in words:
            options.add_unsupported("does not accept --model in `vllm serve`", MODEL_FIRST_HINT)
    elif index is not None and words[index:] != ["--model"]:
        model = words.pop(index).partition("=")[2] or words.pop(index)
        words.insert(0, model)
    names = {word.partition("=")[0].replace("_", "-") for word in words}
    model_is_late = "--served-model-name" in names and CONFIG_FILE not in names and words[0].startswith("-")
    if model_is_late and "model-after-served-name" not in parser.behaviours:
        reason = "needs the model as its first argument when --served-model-name is set"
        options.add_unsupported(reason, MODEL_FIRST_HINT)


def _insert_config_file(options: Options, parser: Parser, words: list[str]) -> list[str]:
    """Insert the --config file's arguments right after the model, so that a flag on the command line overrides them."""
    file_words, other_words = options.split_off_config_file(words, partial(_config_file_words, options, parser))
    model = [word for word in words[:1] if not word.startswith("-")]
    if file_words and options.invocation.program == "vllm serve" and not model and "--model" not in file_words:
        options.add_parse_error(f"needs the model as its first argument or in the {CONFIG_FILE} file", MODEL_FIRST_HINT)
    return [*model, *file_words, *other_words[len(model) :]]


def _config_file_words(options: Options, parser: Parser, settings: Mapping[Any, Any]) -> Iterator[str]:
    """Yield the arguments that vLLM makes from the mapping in a --config file."""
    if not settings:
        options.add_parse_error(f"crashes on an empty {CONFIG_FILE} file", f"Remove {CONFIG_FILE}.")
    for key, value in settings.items():
        if value is not False and value != []:
            yield f"--{key}"
        if isinstance(value, dict):
            if "config-mappings" not in parser.behaviours:
                reason = f"does not accept a nested mapping in the {CONFIG_FILE} file"
                options.add_unsupported(reason, "Write the mapping as JSON in single quotes.")
            yield json.dumps(value, ensure_ascii=False)
        elif not isinstance(value, bool):
            yield from map(str, value if isinstance(value, list) else [value])


def _normalise_flags(options: Options, words: list[str]) -> Iterator[str]:
    """Replace the underscores in flag names with dashes, and expand shorthands such as -O3."""
    level_flag = "--optimization-level" if "--optimization-level" in options.flags else "-O.level"
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        if name := re.match(r"--[^.=]*", word):
            yield name[0].replace("_", "-") + word[name.end() :]
        elif re.match(r"-O[^.]", word):
            yield from (level_flag, word[2:].removeprefix("="))
        elif word.startswith("-O.") and "-O" not in options.flags:
            yield word.replace("-O", "-cc", 1)
        elif word == "-O" and next_word in ("0", "1", "2", "3"):
            yield level_flag
        else:
            yield word


def _join_dotted_keys(words: Iterator[str]) -> list[str]:
    """Collect each `--flag.key value` into one JSON value. It comes last, so it replaces other JSON for that flag."""
    result: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    for word in words:
        name, equals, attached_value = word.partition("=")
        if not re.match(r"--?[A-Za-z][\w-]*\.", name):
            result.append(word)
            continue
        flag, *parents, key = name.removesuffix("+").split(".")
        value = attached_value if equals else next(words, None)
        if value is None:
            return [*result, flag]  # the parser then reports the missing value
        mapping = objects.setdefault(flag, {})
        for parent in parents:
            if not isinstance(mapping.get(parent), dict):
                mapping[parent] = {}
            mapping = mapping[parent]
        mapping[key] = value.split(",") if name.endswith("+") else _json_or_text(value)
    for flag, mapping in objects.items():
        result += [flag, json.dumps(mapping, ensure_ascii=False)]
    return result


def _json_or_text(value: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    return value
