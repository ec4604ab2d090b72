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
from eagle3_spec.facts.parsers import ParserFacts

MODEL_FIRST_HINT = "Put the model directly after `vllm serve`."


def collect_arguments(options: Options, facts: ParserFacts) -> list[str]:
    """Return the model, the --config file's arguments, and then the other arguments, which override the file's."""
    words = list(options.invocation.words)
    is_serve = options.invocation.program == "vllm serve"
    if is_serve:
        _move_model_to_front(options, facts, words)
    file_words, other_words = options.split_off_config_file(words, partial(_config_file_words, options, facts))
    model = [word for word in words[:1] if not word.startswith("-")]
    if is_serve and file_words and not model and "--model" not in file_words:
        options.add_parse_error(f"needs the model as its first argument or in the {CONFIG_FILE} file", MODEL_FIRST_HINT)
    return [*model, *file_words, *other_words[len(model) :]]


def _move_model_to_front(options: Options, facts: ParserFacts, words: list[str]) -> None:
    """Turn --model into the positional argument of `vllm serve`, in the releases that allow this."""
    index = next((index for index, word in enumerate(words) if re.match("--model(=.|$)", word)), None)
    if "model-flag" not in facts.behaviours:
        if "--model" in words:
            options.add_unsupported("does not accept --model in `vllm serve`", MODEL_FIRST_HINT)
    elif index is not None and words[index:] != ["--model"]:
        model = words.pop(index).partition("=")[2] or words.pop(index)  # --model=NAME or --model NAME
        words.insert(0, model)
    names = {word.partition("=")[0].replace("_", "-") for word in words}
    model_is_late = "--served-model-name" in names and CONFIG_FILE not in names and words[0].startswith("-")
    if model_is_late and "model-after-served-name" not in facts.behaviours:
        reason = "needs the model as its first argument when --served-model-name is set"
        options.add_unsupported(reason, MODEL_FIRST_HINT)


def _config_file_words(options: Options, facts: ParserFacts, settings: Mapping[Any, Any]) -> Iterator[str]:
    if not settings:
        options.add_parse_error(f"crashes on an empty {CONFIG_FILE} file", f"Remove {CONFIG_FILE}.")
    for key, value in settings.items():
        if value is not False and value != []:
            yield f"--{key}"
        if isinstance(value, dict):
            if "config-mappings" not in facts.behaviours:
                reason = f"does not accept a nested mapping in the {CONFIG_FILE} file"
                options.add_unsupported(reason, "Write the mapping as JSON in single quotes.")
            yield json.dumps(value, ensure_ascii=False)
        elif not isinstance(value, bool):
            yield from map(str, value if isinstance(value, list) else [value])


def normalise_flags(options: Options, words: list[str]) -> Iterator[str]:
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


def join_dotted_keys(words: Iterator[str]) -> list[str]:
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
        mapping[key] = value.split(",") if name.endswith("+") else _json_or_text(value)  # --flag.key+ a,b is a list
    for flag, mapping in objects.items():
        result += [flag, json.dumps(mapping, ensure_ascii=False)]
    return result


def _json_or_text(value: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    return value
