"""Find the one server command in the text that a user has passed to --command."""

import re
import textwrap

from eagle3_spec.engines.commandline import (
    UNRESOLVED_OUTPUT,
    UNRESOLVED_WORDS,
    Command,
    ServerInvocation,
    is_unresolved,
)
from eagle3_spec.engines.commandline.documents import is_document, servers_in_document
from eagle3_spec.engines.commandline.files import Files
from eagle3_spec.engines.commandline.programs import ServerFinder
from eagle3_spec.engines.commandline.words import cannot_follow, check_length
from eagle3_spec.engines.llamacpp import commandline as llamacpp
from eagle3_spec.engines.sglang import commandline as sglang
from eagle3_spec.engines.tensorrt import commandline as tensorrt
from eagle3_spec.engines.vllm import commandline as vllm
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.facts.releases import known_versions

# The engine's name and the function that reads its flags, by the first word of the `Program`.
_READERS = {
    "vllm": ("vllm", vllm.read),
    "sglang": ("sglang", sglang.read),
    "llama-server": ("llama.cpp", llamacpp.read),
    "trtllm-serve": ("tensorrt-llm", tensorrt.read),
}
_SERVER_HINT = (
    "Pass the line that starts with `vllm serve`, `sglang serve`, `python -m sglang.launch_server`, `llama-server` "
    "or `trtllm-serve`."
)
_MARKDOWN_CODE_BLOCK = re.compile(r"(?ms)^[ \t]*(?:```|~~~) ?(\w*)[^`\n]*\n(.*?)(?:^[ \t]*(?:```|~~~)|\Z)")
NON_SHELL_LANGUAGES = ("python", "py", "json", "yaml", "yml", "toml", "log", "diff")
_SHELL_PROMPT = re.compile(r"(?m)^(?:\([\w.-]+\) )?(?:[$%\u276f]|\[?[\w.-]+@[\w.-]+[: ][^\s$#]*[$#]) ")
_PLACEHOLDER = re.compile(r"\{\{[^{}\n]*\}\}|(?<![<\w])<[A-Za-z][\w ./-]{0,80}(?<! )>")  # {{ .Values.tp }} or <model>
_ELLIPSIS = re.compile(r"(?<!\S)(\.\.\.|…)(?!\S)")
_MAY_START_SERVER = re.compile(r"(?im)vllm|sglang|llama[-_.](server|cpp)|trtllm|--model|\.(sh|py|sbatch)\b")


def read_command(text: object) -> Command:
    """Find the server in a pasted text. Nothing in the text is run, and this process's environment is not used."""
    if not isinstance(text, str):
        raise UsageError(f"The command must be a string, not a {type(text).__name__}.")
    finder = ServerFinder()
    commands = find_commands(text, finder)
    if len(commands) > 1:
        raise UsageError("The command starts more than one server. Check one server at a time.")
    if commands:
        return commands[0]
    if _MAY_START_SERVER.search(text) or any(is_unresolved(words[0]) for words in finder.other_commands):
        raise CannotCheckError(
            "No server command was found, although the text may start a server indirectly, through a script, an image "
            f"or another program. {_SERVER_HINT}"
        )
    raise UsageError(f"The command does not start a supported engine. {_SERVER_HINT}")


def find_commands(text: str, finder: ServerFinder | None = None) -> list[Command]:
    """Return every server that the text starts."""
    check_length(len(text))
    if "\0" in text:
        raise UsageError("The command contains a null character. If it comes from a UTF-16 file, convert it to UTF-8.")
    finder = finder or ServerFinder()
    try:
        servers = [server for block in _code_blocks(text) for server in _servers_in_block(block, finder)]
    except RecursionError:
        raise cannot_follow("it is nested too deeply", "Pass only the line that starts the server.") from None
    return list(map(_as_command, servers))


def _as_command(server: ServerInvocation) -> Command:
    engine, reader = _READERS[server.program.split()[0]]
    return Command(engine, server, reader, known_versions(engine)[-1])


def _code_blocks(text: str) -> list[str]:
    """Return the shell script and then each YAML or Dockerfile block, without Markdown fences and shell prompts."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).encode(errors="replace").decode()
    if all(line.startswith(">") for line in text.strip().splitlines()):  # a Markdown block quote
        text = re.sub(r"(?m)^> ?", "", text.strip())
    if re.search(r"(?m) [`^]\n\s*-", text):  # a line that is continued with ` or ^ instead of a backslash
        raise cannot_follow("it is written for PowerShell or cmd", "Rewrite the command for bash.")
    script = ""  # all shell blocks are joined, because one block may assign the variables that the next block uses
    documents = []
    for language, code in _MARKDOWN_CODE_BLOCK.findall(text) or [("", text)]:
        code = _remove_prompts(textwrap.dedent(code))
        if is_document(code):
            documents.append(code)
        elif language not in NON_SHELL_LANGUAGES:
            script += code
    return [script, *documents]


def _remove_prompts(text: str) -> str:
    """Remove the backticks around inline code, shell prompts, and the ! before a command in a notebook."""
    stripped = text.strip()
    if stripped.startswith("`") and stripped.endswith("`"):
        text = stripped.strip("`")
    # A > at the start of a line may be a redirect. It is a prompt if the text has other prompts, or a flag follows it.
    if _SHELL_PROMPT.search(text) or re.search(r"(?m)^>[ \t]+-", text):
        text = re.sub(r"(?m)^>(?: |$)", "", _SHELL_PROMPT.sub("", text))
    return re.sub(r"(?m)^!(?=\w)", "", text)


def _servers_in_block(text: str, finder: ServerFinder) -> list[ServerInvocation]:
    text = _ELLIPSIS.sub(UNRESOLVED_WORDS, _PLACEHOLDER.sub(UNRESOLVED_OUTPUT, text))
    return servers_in_document(text, finder) if is_document(text) else finder.in_script(text, {}, Files())
