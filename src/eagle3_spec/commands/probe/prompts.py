"""The probe's prompts: plain text with one a line, or JSON Lines."""

import codecs
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import SourceLike

_BUILT_IN = Path(__file__).with_name("prompts.txt")
_FORMS = 'Each line is an object with "prompt", with "messages", or with "token_ids" and "prompt_length".'
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_FIELD = r"(prompts?|questions?|instructions?|input|text|messages|conversations?|turns)"
# For each format: its file suffixes, and a first line that shows it under any other name.
_OTHER_FORMATS = {
    "a CSV or TSV table": ((".csv", ".tsv"), rf'(?=.*[,;\t])("?\w*"?[,;\t])*"?{_FIELD}"?([,;\t]"?\w*"?)*|sep=.'),
    "YAML": ((".yaml", ".yml"), rf"---|%YAML .*|{_FIELD}:|- ({_FIELD}|role|id): .*"),
    "TOML": ((".toml",), rf"\[\[?{_FIELD}\]\]?|{_FIELD} *= *\[.*"),
    "HTML or XML": ((".html", ".htm", ".xml"), r"<(!doctype|\?xml) .*"),
    "Rich Text": ((".rtf",), r"\{\\rtf.*"),
}


@dataclass(frozen=True)
class Question:
    """A prompt that the target has yet to answer."""

    messages: list[dict[str, Any]]


@dataclass(frozen=True)
class TokenSequence:
    token_ids: list[int]
    prompt_length: int


Prompt = Question | TokenSequence


def read_prompts(given: SourceLike | None, vocab_size: int) -> list[Prompt]:
    if not isinstance(given, str | os.PathLike | None):
        raise UsageError("prompts is the path of a text or JSON Lines file.")
    path = _BUILT_IN if given is None else Path(given)
    text = _text(path).replace("\r\n", "\n").replace("\r", "\n")
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise UsageError(f"{path} holds no prompt. Write one a line.")
    if other := _other_format(path, next(iter(lines.values()))):
        raise UsageError(f"{path} {other}")
    if isinstance(whole := _parsed(text), list) and whole:  # one JSON list in place of lines
        records = (item if isinstance(item, dict) else {"prompt": item} for item in whole)
        lines = dict(enumerate(map(json.dumps, records), 1))
    starts_with_object = isinstance(_parsed(next(iter(lines.values()))), dict)
    is_json = (
        starts_with_object
        or isinstance(whole, dict)
        or _JSON_START.match(text)
        or path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    )
    prompts = []
    for number, line in lines.items():
        try:
            prompts.append(_prompt(json.loads(line) if is_json else {"prompt": line}, vocab_size))
        except (ValueError, RecursionError) as error:
            cause = f"it is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            unit = "item" if isinstance(whole, list) else "line"
            raise UsageError(f"{path}, {unit} {number}: {cause}. {_FORMS}") from None
    return prompts


def _other_format(path: Path, first_line: str) -> str | None:
    """Say what the file is, if its lines are not prompts, as the rest of a sentence about it."""
    if first_line.startswith("version https://git-lfs"):
        return "is a Git LFS pointer, not the prompts themselves. Run `git lfs pull`."
    for name, (suffixes, start) in _OTHER_FORMATS.items():
        if path.suffix.lower() in suffixes or re.fullmatch(start, first_line, re.IGNORECASE):
            return f"seems to be {name}, which the probe does not read. Save one prompt a line as .txt, or JSON Lines."
    return None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read the prompts in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not text in UTF-8. Save it as UTF-8.")
    return text


def _prompt(record: Any, vocab_size: int) -> Prompt:
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    if "token_ids" in record:
        return _token_sequence(record["token_ids"], record.get("prompt_length"), vocab_size)
    messages = record.get("messages", [{"role": "user", "content": record.get("prompt")}])
    if not isinstance(messages, list) or not all(_is_message(message) for message in messages):
        raise ValueError("it has no prompt as text, or a message lacks its role or its content")
    while messages and messages[-1]["role"] == "assistant":  # the target gives its own answer
        messages = messages[:-1]
    if not any(message["content"].strip() for message in messages):
        raise ValueError("it asks nothing")
    return Question(messages)


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        return False
    message["content"].encode()  # raises a ValueError on half a surrogate pair, as the tokenizer would
    return True


def _token_sequence(tokens: Any, prompt_length: Any, vocab_size: int) -> TokenSequence:
    if not isinstance(tokens, list) or not all(type(token) is int and 0 <= token < vocab_size for token in tokens):
        raise ValueError(f"token_ids must be a list of integers from 0 to {vocab_size - 1}")
    if type(prompt_length) is not int or not 1 <= prompt_length < len(tokens):
        raise ValueError("prompt_length must be at least 1, and less than the number of tokens")
    return TokenSequence(tokens, prompt_length)
