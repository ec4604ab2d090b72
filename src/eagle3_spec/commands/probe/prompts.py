"""Read the probe's prompts from a UTF-8 file: plain text with one prompt per line, JSON Lines, or a JSON list."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import SourceLike

_BUILT_IN = Path(__file__).with_name("prompts.txt")
_JSON_HINT = 'Write each prompt as an object with "prompt", with "messages", or with "token_ids" and "prompt_length".'
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# The names that datasets commonly use for the prompt column.
_FIELD = r"(prompts?|questions?|instructions?|input|text|messages|conversations?|turns)"
# Formats that must not be mistaken for plain text. Each has its file suffixes, and a pattern for its first line.
_OTHER_FORMATS = {
    "a CSV or TSV table": ((".csv", ".tsv"), rf'(?=.*[,;\t])("?\w*"?[,;\t])*"?{_FIELD}"?([,;\t]"?\w*"?)*|sep=.'),
    "YAML": ((".yaml", ".yml"), rf"---|%YAML .*|{_FIELD}:|- ({_FIELD}|role|id): .*"),
    "TOML": ((".toml",), rf"\[\[?{_FIELD}\]\]?|{_FIELD} *= *\[.*"),
    "HTML or XML": ((".html", ".htm", ".xml"), r"<(!doctype|\?xml) .*"),
    "Rich Text": ((".rtf",), r"\{\\rtf.*"),
}


@dataclass(frozen=True)
class Question:
    """A conversation that the target must answer."""

    messages: list[dict[str, Any]]


@dataclass(frozen=True)
class TokenSequence:
    """The tokens of a prompt, followed by the tokens of its answer if there is one."""

    token_ids: list[int]
    prompt_length: int

    @property
    def has_answer(self) -> bool:
        return len(self.token_ids) > self.prompt_length


Prompt = Question | TokenSequence


def read_prompts(source: SourceLike | None, vocab_size: int) -> list[Prompt]:
    """Return the prompts in the file, or the built-in prompts if `source` is None."""
    if not isinstance(source, str | os.PathLike | None):
        raise UsageError("prompts must be the path of a text or JSON Lines file.")
    path = _BUILT_IN if source is None else Path(source)
    text = _read_text(path)
    entries = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not entries:
        raise UsageError(f"{path} contains no prompts. Write one prompt per line.")
    _reject_other_formats(path, next(iter(entries.values())))
    document = _json_or_none(text)
    if isinstance(document, list) and document:  # treat each item of a JSON list like a line of JSON Lines
        records = (record if isinstance(record, dict) else {"prompt": record} for record in document)
        entries = dict(enumerate(map(json.dumps, records), 1))
    # Broken JSON must count as JSON too, so that it gives an error instead of being used as plain text.
    is_json = (
        isinstance(_json_or_none(next(iter(entries.values()))), dict)
        or isinstance(document, dict)
        or _JSON_START.match(text)
        or path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    )
    prompts = []
    for number, entry in entries.items():
        try:
            prompts.append(_parse_prompt(json.loads(entry) if is_json else {"prompt": entry}, vocab_size))
        except (ValueError, RecursionError) as error:
            cause = f"the line is not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            unit = "item" if isinstance(document, list) else "line"
            raise UsageError(f"{path}, {unit} {number}: {cause}. {_JSON_HINT}") from None
    return prompts


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read the prompts in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:  # UTF-16 without a byte-order mark can decode as UTF-8 without an error
        raise UsageError(f"{path} contains NUL characters, so it is probably UTF-16 or binary. Save the file as UTF-8.")
    return text


def _reject_other_formats(path: Path, first_line: str) -> None:
    if first_line.startswith("version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the prompts themselves. Run `git lfs pull`.")
    for name, (suffixes, first_line_pattern) in _OTHER_FORMATS.items():
        if path.suffix.lower() in suffixes or re.fullmatch(first_line_pattern, first_line, re.IGNORECASE):
            raise UsageError(
                f"{path} looks like {name}, which the probe does not read. Save the prompts as a .txt file with one "
                "prompt per line, or as JSON Lines."
            )


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _parse_prompt(record: Any, vocab_size: int) -> Prompt:
    """Convert one JSON record to a prompt, or raise a ValueError that says what is wrong with the record."""
    if not isinstance(record, dict):
        raise ValueError("the value is not a JSON object")
    if "token_ids" in record:
        return _parse_token_sequence(record["token_ids"], record.get("prompt_length"), vocab_size)
    messages = record.get("messages", [{"role": "user", "content": record.get("prompt")}])
    if not isinstance(messages, list) or not all(_is_message(message) for message in messages):
        raise ValueError('the object has no prompt text, or a message has no "role" or no "content" string')
    while messages and messages[-1]["role"] == "assistant":  # the target writes its own answer
        messages = messages[:-1]
    if not any(message["content"].strip() for message in messages):
        raise ValueError("the prompt is empty")
    return Question(messages)


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        return False
    message["content"].encode()  # raises a ValueError for a lone surrogate, which would crash the tokenizer later
    return True


def _parse_token_sequence(tokens: Any, prompt_length: Any, vocab_size: int) -> TokenSequence:
    if not isinstance(tokens, list) or not all(type(token) is int and 0 <= token < vocab_size for token in tokens):
        raise ValueError(f"token_ids must be a list of integers from 0 to {vocab_size - 1}")
    if type(prompt_length) is not int or not 1 <= prompt_length < len(tokens):
        raise ValueError("prompt_length must be an integer of at least 1, and less than the number of tokens")
    return TokenSequence(tokens, prompt_length)
