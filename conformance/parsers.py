"""Run the argument parser of one release of vLLM or SGLang, without starting a server.

    python -m conformance.parsers ENGINE OUTPUT [LINES]

This writes a description of the parser's flags to OUTPUT. If LINES names a JSON file of argument lists, it writes the
parser's answer to each list instead. `releases.python_path` gives the PYTHONPATH that selects the release.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import json
import os
import re
import sys
import tempfile
import typing
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from transformers.utils import DummyObject

from conformance import offline, stubs

offline.stay_on_loopback()

# The kind of value that a flag accepts, by the name of the function that converts the value.
_VALUE_KINDS = {"int": "integer", "float": "number", "human_readable_int": "size", "human_readable_int_or_auto": "size"}
# The attributes of the parser's result that an answer includes.
_ANSWER_ATTRIBUTES = {
    "vllm": ("model", "speculative_config", "tensor_parallel_size", "max_model_len", "trust_remote_code"),
    "sglang": ("model_path", "speculative_draft_model_path", "tp_size", "context_length", "trust_remote_code"),
}
_REJECTED = object()


class VLLMParser:
    """The parser of `vllm serve`. It is built as a subcommand, because that changes how --model and --config work."""

    def __init__(self) -> None:
        stubs.stub_packages("lmformatenforcer")
        stubs.prepare_vllm()
        root = Path(importlib.import_module("vllm").__file__).parent
        file = next(
            path for path in root.glob("entrypoints/*/cli_args.py") if "def make_arg_parser" in path.read_text()
        )
        module = importlib.import_module(f"vllm.entrypoints.{file.parent.name}.cli_args")
        self.top_parser = module.FlexibleArgumentParser()
        self.parser = module.make_arg_parser(self.top_parser.add_subparsers(dest="subparser").add_parser("serve"))

    def parse(self, words: list[str]) -> argparse.Namespace:
        result = self.top_parser.parse_args(["serve", *words])
        result.model = result.model_tag or result.model
        return result

    def facts(self) -> dict:
        from vllm.config import SpeculativeConfig

        tests = {
            "model-flag": ["--model", "m"],
            "model-after-served-name": ["--served-model-name", "n", "--port", "1", "m"],
            "config-mappings": ["m", "--config", "speculative-config: {model: d}"],
        }
        return {
            "behaviours": [name for name, words in tests.items() if _answer(self, words, ()) is not None],
            "speculative-config": [field.name for field in dataclasses.fields(SpeculativeConfig) if field.init],
        }


class SGLangParser:
    """The parser of `python -m sglang.launch_server`, without the later steps that open the model."""

    def __init__(self) -> None:
        stubs.stub_packages("sgl_kernel", "torchvision", "vllm", "flashinfer", "decord")
        # Old releases register an image processor when they are imported, and that needs torchvision.
        look_up = DummyObject.__getattribute__
        DummyObject.__getattribute__ = lambda cls, name: mock.Mock() if name == "register" else look_up(cls, name)
        self.module = importlib.import_module("sglang.srt.server_args")
        self.parser = argparse.ArgumentParser()
        self.module.ServerArgs.add_cli_args(self.parser)

    def parse(self, words: list[str]) -> argparse.Namespace:
        with mock.patch.object(self.module.ServerArgs, "from_cli_args", lambda result: result):
            result = self.module.prepare_server_args(words)
        result.tp_size = getattr(result, "tensor_parallel_size", None) or result.tp_size
        return result

    def facts(self) -> dict:
        root = Path(self.module.__file__).parent
        parts = next(root.glob("**/server_args_config_parser.py")).relative_to(root).with_suffix("").parts
        merger_class = importlib.import_module(".".join(["sglang.srt", *parts])).ConfigArgumentMerger
        merger = merger_class(self.parser) if "parser" in inspect.signature(merger_class).parameters else merger_class()
        to_words = merger._convert_config_to_args
        # For each behaviour, a config file's content, and the word that appears in the arguments if the release has it.
        tests = {"config-mappings": ({"a": {"b": 1}}, '{"b": 1}'), "config-booleans": ({"a": True}, "true")}
        actions = self.parser._option_string_actions
        long_flags = [name for name in actions if name.startswith("--")]
        return {
            "behaviours": [name for name, (config, word) in tests.items() if word in to_words(config)],
            "refused-in-config": [name for name in long_flags if not _works_in_config(to_words, name, actions[name])],
        }


def _works_in_config(to_words, name: str, action: argparse.Action) -> bool:
    """Return whether SGLang turns this flag's key in a config file into no more words than the flag accepts."""
    value, word_count = (True, 1) if action.nargs == 0 else ("x", 2)
    try:
        return len(to_words({name[2:]: value})) <= word_count
    except ValueError:
        return False


def _answer(engine, words: list[str], attributes: tuple[str, ...]) -> dict | None:
    """Parse the words, and return these attributes of the result, or None if the parser rejects the words.

    The word after --config is the content of that file, not its name.
    """
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        if "--config" in words[:-1]:
            index = words.index("--config") + 1
            file = Path(scratch, "config.yaml")
            file.write_text(words[index])
            words = [*words[:index], str(file), *words[index + 1 :]]
        try:
            result = engine.parse(words)
        except (SystemExit, Exception):
            return None
    return {name: getattr(result, name) for name in attributes}


def _convert(action: argparse.Action, text: str):
    """Return the value that the flag converts this text to, or _REJECTED."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return (action.type or str)(text)
    except (SystemExit, Exception):
        return _REJECTED


def _accepts(action: argparse.Action, text: str) -> bool:
    value = _convert(action, text)
    return value is not _REJECTED and (not action.choices or value in action.choices)


def _innermost(function):
    """Return the function inside wrappers such as vLLM's optional_type."""
    cells = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    inner = next(filter(callable, cells), None)
    return _innermost(inner) if inner and getattr(function, "__name__", "").startswith("_") else function


def _value_facts(action: argparse.Action) -> dict:
    """Describe the values that a flag accepts. If we do not recognise its type, its values will not be checked."""
    facts = {"kind": _VALUE_KINDS.get(getattr(_innermost(action.type), "__name__", ""))}
    rejects_non_json = all(_convert(action, text) is _REJECTED for text in ("word", "{'a': 1}", "a=1", "a:1", "a,b"))
    if not facts["kind"] and rejects_non_json and _convert(action, "{}") is not _REJECTED:
        facts["kind"] = "json"
    if facts["kind"] == "size":
        factors = {unit: _convert(action, f"1{unit}") for unit in (*"kKmMgGtT", "Ki", "Mi", "Gi", "Ti")}
        facts["units"] = {unit: factor for unit, factor in factors.items() if factor is not _REJECTED}
    choices = [str(getattr(choice, "value", choice)) for choice in action.choices or () if choice is not None]
    # Record the choices only if the conversion does no more than change the case of a word.
    if choices and _convert(action, "some-word_") in ("some-word_", "SOME-WORD_", _REJECTED):
        facts["choices"] = sorted(choices)
        facts["any_case"] = _convert(action, choices[0].swapcase()) == choices[0] != choices[0].swapcase()
    if facts["kind"] or "choices" in facts:
        special_words = [text for text in ("", "None", "none", "auto") if text not in choices]
        facts["special_values"] = [text for text in special_words if _accepts(action, text)]
    return facts


def _json_keys(action: argparse.Action, config: object, parents: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the dotted keys that a JSON value may have, at each level where the parser rejects unknown keys."""
    if not dataclasses.is_dataclass(config):
        return
    validators = getattr(getattr(config, "__pydantic_decorators__", None), "model_validators", {})
    if any(validator.info.mode != "after" for validator in validators.values()):  # such a validator may rename a key
        return
    value = functools.reduce(lambda inner, key: {key: inner}, parents[::-1], {"no_such_key": 1})
    try:
        action.type(json.dumps(value))
    except Exception as error:
        if re.search(r"no_such_key\s+(Unexpected keyword|Extra inputs)", str(error).replace("\\n", " ")):
            for field in config.__dataclass_fields__.values():
                yield ".".join([*parents, field.name])
                for field_type in typing.get_args(field.type) or [field.type]:
                    yield from _json_keys(action, field_type, (*parents, field.name))


def _describe_flag(parser: argparse.ArgumentParser, action: argparse.Action) -> dict:
    """Describe one flag, with the keys of `Flag` in eagle3_spec.facts.parsers."""
    names = [name for name, owner in parser._option_string_actions.items() if owner is action]
    facts = {"names": names, "setting": action.dest, "required": action.required}
    if action.nargs != 0:
        facts |= {"nargs": action.nargs or 1, **_value_facts(action)}
    if facts.get("kind") == "json":  # vLLM passes the config class to the converting function as a default argument
        classes = getattr(_innermost(action.type), "__defaults__", None) or ()
        facts["keys"] = sorted({key for config in classes for key in _json_keys(action, config)})
    if isinstance(action, argparse.BooleanOptionalAction):
        results = {name: argparse.Namespace() for name in names}
        for name, result in results.items():
            action(parser, result, None, name)
        facts["off"] = [name for name, result in results.items() if not getattr(result, action.dest)]
    facts["removed"] = _is_removed(parser, action)
    return {key: value for key, value in facts.items() if value}


def _is_removed(parser: argparse.ArgumentParser, action: argparse.Action) -> bool:
    """Return whether the parser has this flag only to reject it with an explanation."""
    if "Deprecated" not in type(action).__name__ or action.choices:
        return False
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            action(parser, argparse.Namespace(), "1", action.option_strings[0])
    except (SystemExit, ValueError):
        return True
    return False


def main(name: str, output: str, lines: str | None = None) -> None:
    engine = {"vllm": VLLMParser, "sglang": SGLangParser}[name]()
    if lines:
        result = [_answer(engine, words, _ANSWER_ATTRIBUTES[name]) for words in json.loads(Path(lines).read_text())]
    else:
        actions = [action for action in engine.parser._actions if action.option_strings]
        result = {"flags": [_describe_flag(engine.parser, action) for action in actions], **engine.facts()}
    Path(output).write_text(json.dumps(result))
    os._exit(0)  # unloading torch takes seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
