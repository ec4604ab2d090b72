"""Find the one server in what a user has pasted."""

import re
import textwrap

from eagle3_spec.engines.commandline import Command, ServerInvocation
from eagle3_spec.engines.commandline.documents import in_document, is_document
from eagle3_spec.engines.commandline.files import Files
from eagle3_spec.engines.commandline.programs import Finder
from eagle3_spec.engines.commandline.unresolved import UNRESOLVED_OUTPUT, UNRESOLVED_WORDS, is_unresolved
from eagle3_spec.engines.commandline.words import check_length
from eagle3_spec.engines.llamacpp import commandline as llamacpp
from eagle3_spec.engines.sglang import commandline as sglang
from eagle3_spec.engines.tensorrt import commandline as tensorrt
from eagle3_spec.engines.vllm import commandline as vllm
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.facts.releases import known_versions

_READERS = {
    "vllm": ("vllm", vllm.read),
    "sglang": ("sglang", sglang.read),
    "llama-server": ("llama.cpp", llamacpp.read),
    "trtllm-serve": ("tensorrt-llm", tensorrt.read),
}
_STARTS = "`vllm serve`, `sglang serve`, `python -m sglang.launch_server`, `llama-server` or `trtllm-serve`"
_FENCED = re.compile(r"(?ms)^[ \t]*(?:```|~~~) ?(\w*)[^`\n]*\n(.*?)(?:^[ \t]*(?:```|~~~)|\Z)")
_OTHER_LANGUAGES = ("python", "py", "json", "yaml", "yml", "toml", "log", "diff")
_PROMPT = re.compile(r"(?m)^(?:\([\w.-]+\) )?(?:[$%\u276f]|\[?[\w.-]+@[\w.-]+[: ][^\s$#]*[$#]) ")
_PLACEHOLDER = re.compile(r"\{\{[^{}\n]*\}\}|(?<![<\w])<[A-Za-z][\w ./-]{0,80}(?<! )>")
_MAY_START_SERVER = re.compile(r"(?im)vllm|sglang|llama[-_.](server|cpp)|trtllm|--model|\.(sh|py|sbatch)\b")


def read_command(text: object) -> Command:
    """Read a user's own serving command. Nothing in it is run, and the caller's environment is not used."""
    if not isinstance(text, str):
        raise UsageError(f"The command must be a string, not a {type(text).__name__}.")
    check_length(len(text))
    if "\0" in text:
        raise UsageError("The command holds a null character. If it comes from a file in UTF-16, save that in UTF-8.")
    finder = Finder()
    try:
        lines = [line for block in _blocks(text) for line in _servers(block, finder)]
    except RecursionError:
        raise CannotCheckError("The command is nested too deeply to follow. Give only the server's line.") from None
    if len(lines) > 1:
        raise UsageError("The command starts more than one server. Give one line at a time.")
    if lines:
        engine, reader = _READERS[lines[0].program.split()[0]]
        return Command(engine, lines[0], reader, known_versions(engine)[-1])
    if _MAY_START_SERVER.search(text) or any(is_unresolved(words[0]) for words in finder.others):
        raise CannotCheckError(
            "No server command was found. A script, an image or another program in it may start the server "
            f"indirectly. Give the line that begins with {_STARTS}."
        )
    raise UsageError(f"The command starts no known engine. Give a line with {_STARTS}.")


def _blocks(text: str) -> list[str]:
    """The code in a paste, without what a terminal, a notebook or Markdown has added."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).encode(errors="replace").decode()
    if all(line.startswith(">") for line in text.strip().splitlines()):  # a quotation in Markdown
        text = re.sub(r"(?m)^> ?", "", text.strip())
    if re.search(r"(?m) [`^]\n\s*-", text):
        raise CannotCheckError(
            "It is not clear what the command runs, because it is written for PowerShell or cmd. Write it for bash."
        )
    blocks = [(name, _without_prompts(textwrap.dedent(code))) for name, code in _FENCED.findall(text) or [("", text)]]
    # One block may assign the variables that the next one uses.
    script = "".join(code for name, code in blocks if name not in _OTHER_LANGUAGES and not is_document(code))
    return [script, *(code for _, code in blocks if is_document(code))]


def _without_prompts(text: str) -> str:
    if (bare := text.strip()).startswith("`") and bare.endswith("`"):
        text = bare.strip("`")
    # Without a first prompt, > may be a redirect. It is a prompt if a flag follows it.
    if _PROMPT.search(text) or re.search(r"(?m)^>[ \t]+-", text):
        text = re.sub(r"(?m)^>(?: |$)", "", _PROMPT.sub("", text))
    return re.sub(r"(?m)^!(?=\w)", "", text)


def _servers(text: str, finder: Finder) -> list[ServerInvocation]:
    text = re.sub(r"(?<!\S)(\.\.\.|…)(?!\S)", UNRESOLVED_WORDS, _PLACEHOLDER.sub(UNRESOLVED_OUTPUT, text))
    return in_document(text, finder) if is_document(text) else finder.in_script(text, {}, Files())
