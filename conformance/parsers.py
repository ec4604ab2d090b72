"""Ask the argument parser of one release of vLLM or SGLang. No server is started.

    PYTHONPATH=<the release> python conformance/parsers.py ENGINE OUTPUT [LINES]

It writes the parser's flags to OUTPUT. With LINES, a JSON file of argument lists, it writes its answer to each instead.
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

import absent
import offline
import torch  # noqa: F401
from transformers.utils import DummyObject

offline.stay_on_loopback()

_KINDS = {"int": "integer", "float": "number", "human_readable_int": "size", "human_readable_int_or_auto": "size"}
# The values that the stored answers keep, by their names in the parser's result.
_KEPT = {
    "vllm": ("model", "speculative_config", "tensor_parallel_size", "max_model_len", "trust_remote_code"),
    "sglang": ("model_path", "speculative_draft_model_path", "tp_size", "context_length", "trust_remote_code"),
}


class VLLM:
    """`vllm serve`, as a subcommand, because that decides how --model and --config are handled."""

    def __init__(self) -> None:
        absent.pretend("torchvision", "openai_harmony", "torchaudio", "cv2", "outlines_core", "diskcache")
        absent.pretend("lmformatenforcer")
        import vllm.platforms

        vllm.platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}
        vllm.platforms._current_platform = None
        root = Path(vllm.__file__).parent
        file = next(
            path for path in root.glob("entrypoints/*/cli_args.py") if "def make_arg_parser" in path.read_text()
        )
        module = importlib.import_module(f"vllm.entrypoints.{file.parent.name}.cli_args")
        self.top = module.FlexibleArgumentParser()
        self.parser = module.make_arg_parser(self.top.add_subparsers(dest="subparser").add_parser("serve"))

    def parse(self, words: list[str]) -> argparse.Namespace:
        result = self.top.parse_args(["serve", *words])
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


class SGLang:
    """`python -m sglang.launch_server`, up to the point where it would look at the model."""

    def __init__(self) -> None:
        absent.pretend("sgl_kernel", "torchvision", "vllm", "flashinfer", "decord")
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
        merger = importlib.import_module(".".join(["sglang.srt", *parts])).ConfigArgumentMerger
        convert = merger(*[self.parser][: "parser" in inspect.signature(merger).parameters])._convert_config_to_args
        tests = {"config-mappings": ({"a": {"b": 1}}, '{"b": 1}'), "config-booleans": ({"a": True}, "true")}
        refused = []
        for name, action in self.parser._option_string_actions.items():
            try:
                refused += (
                    [name] if len(convert({name[2:]: action.nargs == 0 or "x"})) > 1 + (action.nargs != 0) else []
                )
            except ValueError:
                refused.append(name)
        return {
            "behaviours": [name for name, (config, word) in tests.items() if word in convert(config)],
            "refused-in-config": [name for name in refused if name.startswith("--")],
        }


def _answer(engine, words: list[str], kept: tuple[str, ...]) -> dict | None:
    """The kept values, or None if the parser refuses. The word after --config is the text of that file."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        if "--config" in words[:-1]:
            index, file = words.index("--config") + 1, Path(scratch, "config.yaml")
            file.write_text(words[index])
            words = [*words[:index], str(file), *words[index + 1 :]]
        try:
            result = engine.parse(words)
        except (SystemExit, Exception):
            return None
    return {name: getattr(result, name) for name in kept}


def _converted(action: argparse.Action, text: str):
    """What the flag's type makes of a value, or the class Exception if it refuses it."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return (action.type or str)(text)
    except (SystemExit, Exception):
        return Exception


def _innermost(function):
    """The function inside wrappers such as vLLM's optional_type."""
    cells = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    inner = next((item for item in cells if callable(item)), None)
    return _innermost(inner) if inner and getattr(function, "__name__", "").startswith("_") else function


def _value_facts(action: argparse.Action) -> dict:
    """Describe the values that a flag takes. A type that is not recognised gets no description, and is not checked."""
    facts = {"kind": _KINDS.get(getattr(_innermost(action.type), "__name__", ""))}
    refuses = [_converted(action, text) is Exception for text in ("{}", "word", "{'a': 1}", "a=1", "a:1", "a,b")]
    if not facts["kind"] and refuses == [False, *[True] * 5]:
        facts["kind"] = "json"
    if facts["kind"] == "size":
        factors = {unit: _converted(action, f"1{unit}") for unit in (*"kKmMgGtT", "Ki", "Mi", "Gi", "Ti")}
        facts["units"] = {unit: factor for unit, factor in factors.items() if factor is not Exception}
    choices = [str(getattr(choice, "value", choice)) for choice in action.choices or () if choice is not None]
    if choices and _converted(action, "some-word_") in ("some-word_", "SOME-WORD_", Exception):
        facts["choices"] = sorted(choices)
        facts["any_case"] = _converted(action, choices[0].swapcase()) == choices[0] != choices[0].swapcase()
    if facts["kind"] or "choices" in facts:
        special = {text: _converted(action, text) for text in ("", "None", "none", "auto")}
        is_allowed = lambda value: value is not Exception and (not action.choices or value in action.choices)  # noqa: E731
        facts["also"] = [text for text, value in special.items() if is_allowed(value) and text not in choices]
    return facts


def _keys(action: argparse.Action, config: object, parents: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted keys that a JSON value may have, at each level where the parser refuses any other key."""
    if not dataclasses.is_dataclass(config):
        return
    validators = getattr(getattr(config, "__pydantic_decorators__", None), "model_validators", {})
    if any(item.info.mode != "after" for item in validators.values()):  # such a validator may rename a key
        return
    value = functools.reduce(lambda inner, key: {key: inner}, parents[::-1], {"no_such_key": 1})
    try:
        action.type(json.dumps(value))
    except Exception as error:
        if re.search(r"no_such_key\s+(Unexpected keyword|Extra inputs)", str(error).replace("\\n", " ")):
            for field in config.__dataclass_fields__.values():
                yield ".".join([*parents, field.name])
                for kind in typing.get_args(field.type) or [field.type]:
                    yield from _keys(action, kind, (*parents, field.name))


def _flag(parser: argparse.ArgumentParser, action: argparse.Action) -> dict:
    names = [name for name, other in parser._option_string_actions.items() if other is action]
    facts = {"names": names, "setting": action.dest, "required": action.required}
    if action.nargs != 0:
        facts |= {"values": action.nargs or 1, **_value_facts(action)}
    if facts.get("kind") == "json":  # vLLM gives the class to the converting function as a default argument
        classes = getattr(_innermost(action.type), "__defaults__", None) or ()
        facts["keys"] = sorted({key for config in classes for key in _keys(action, config)})
    if isinstance(action, argparse.BooleanOptionalAction):
        results = {name: argparse.Namespace() for name in names}
        for name, result in results.items():
            action(parser, result, None, name)
        facts["off"] = [name for name, result in results.items() if not getattr(result, action.dest)]
    facts["removed"] = _is_removed(parser, action)
    return {key: value for key, value in facts.items() if value}


def _is_removed(parser: argparse.ArgumentParser, action: argparse.Action) -> bool:
    """Whether the parser knows the flag only to refuse it."""
    if "Deprecated" not in type(action).__name__ or action.choices:
        return False
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            action(parser, argparse.Namespace(), "1", action.option_strings[0])
    except (SystemExit, ValueError):
        return True
    return False


def main(name: str, output: str, lines: str | None = None) -> None:
    engine = {"vllm": VLLM, "sglang": SGLang}[name]()
    if lines:
        result = [_answer(engine, words, _KEPT[name]) for words in json.loads(Path(lines).read_text())]
    else:
        actions = [action for action in engine.parser._actions if action.option_strings]
        result = {"flags": [_flag(engine.parser, action) for action in actions], **engine.facts()}
    Path(output).write_text(json.dumps(result))
    os._exit(0)  # unloading torch takes seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
