"""Find the server commands in a model card's blocks of code."""

import re
from collections.abc import Sequence
from dataclasses import replace

from eagle3_spec.checkpoint.card import CodeBlock
from eagle3_spec.engines.commandline import Command
from eagle3_spec.engines.read_command import NON_SHELL_LANGUAGES, find_commands
from eagle3_spec.errors import Eagle3SpecError

_STARTS_SERVER = re.compile(r"vllm\s+serve|sglang[.\s]+(serve|launch_server)|api_server|vllm-openai|trtllm-serve")
_MAX_BLOCKS = 50
# A llama.cpp command serves a converted GGUF file, and not the draft that the card belongs to.
_OTHER_FORMAT = "llama.cpp"


def commands_in_card(blocks: Sequence[CodeBlock]) -> tuple[list[tuple[int, Command]], int]:
    """Return each command with the line of its block, and the number of blocks whose commands could not be read."""
    is_readable = (
        block for block in blocks if block.language in ("yaml", "yml") or block.language not in NON_SHELL_LANGUAGES
    )
    with_server = [block for block in is_readable if _STARTS_SERVER.search(block.code)]
    commands = []
    unread = len(with_server[_MAX_BLOCKS:])
    for block in with_server[:_MAX_BLOCKS]:
        try:
            found = find_commands(block.code)
        except Eagle3SpecError:
            unread += 1
            continue
        commands += [(block.line, _without_disk(command)) for command in found if command.engine != _OTHER_FORMAT]
    return commands, unread


def _without_disk(command: Command) -> Command:
    """Keep the command from opening files on this machine, because a card is not trusted."""
    files = replace(command.invocation.files, may_read_disk=False)
    return replace(command, invocation=replace(command.invocation, files=files))
