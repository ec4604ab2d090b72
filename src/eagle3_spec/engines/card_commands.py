"""Find the server commands in a model card's blocks of code."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from eagle3_spec.checkpoint.card import CodeBlock
from eagle3_spec.engines.commandline import Command
from eagle3_spec.engines.read_command import NON_SHELL_LANGUAGES, find_commands
from eagle3_spec.errors import Eagle3SpecError

_STARTS_SERVER = re.compile(r"vllm\s+serve|sglang[.\s]+(serve|launch_server)|api_server|vllm-openai|trtllm-serve")
# A llama.cpp command serves a converted GGUF file, and not the draft that the card belongs to.
_OTHER_FORMAT = "llama.cpp"


def commands_in_card(blocks: Sequence[CodeBlock]) -> Iterator[tuple[int, Command | Eagle3SpecError]]:
    """Yield each command with the line of its block. For a block that cannot be parsed, yield the error instead."""
    for block in blocks:
        is_shell_or_yaml = block.language in ("yaml", "yml") or block.language not in NON_SHELL_LANGUAGES
        if not (is_shell_or_yaml and _STARTS_SERVER.search(block.code)):
            continue
        try:
            # With the blank lines, a message about a broken line gives that line's number in the card.
            commands = find_commands("\n" * block.lines_before_code + block.code)
        except Eagle3SpecError as error:
            yield block.line, error
            continue
        yield from ((block.line, _without_disk(command)) for command in commands if command.engine != _OTHER_FORMAT)


def _without_disk(command: Command) -> Command:
    """Keep the command from opening files on this machine, because a card is not trusted."""
    files = replace(command.invocation.files, may_read_disk=False)
    return replace(command, invocation=replace(command.invocation, files=files))
