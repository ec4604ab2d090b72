"""Find the servers that commands start, behind programs such as env, srun, ssh, bash -c and docker run."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from eagle3_spec.engines.commandline import BrokenContinuation, Program, ServerInvocation, shell
from eagle3_spec.engines.commandline.files import Files
from eagle3_spec.engines.commandline.shell import SimpleCommand
from eagle3_spec.engines.commandline.unresolved import ANY_VARIABLE, UNRESOLVED, is_unresolved
from eagle3_spec.errors import CannotCheckError, Eagle3SpecError

# The words that start each server. A pattern matches a word without its folder.
_STARTS: dict[tuple[str, ...], Program] = {
    ("vllm", "serve"): "vllm serve",
    ("-m", r"vllm\.entrypoints\.cli\.main", "serve"): "vllm serve",
    ("-m", r"vllm\.entrypoints\.openai\.api_server"): "vllm module",
    ("sglang", "serve"): "sglang serve",
    ("-m", r"sglang\.launch_server"): "sglang module",
    (r"llama-server(\.exe)?",): "llama-server",
    ("trtllm-serve", "serve"): "trtllm-serve",
    ("trtllm-serve",): "trtllm-serve",
}
_SHELLS = ("bash", "sh", "zsh", "dash", "su")
_CONTAINERS = ("docker", "podman", "nerdctl")
# The programs that run their arguments as a command.
_RUNNERS = re.compile(
    r"python[\d.]*(\.exe)?|env|nohup|sudo|timeout|exec|time|nice|ionice|chrt|taskset|numactl|stdbuf|setsid|unbuffer"
    r"|uvx?|poetry|pipenv|pixi|pdm|conda|mamba|micromamba|srun|sbatch|salloc|mpirun|mpiexec|torchrun|nsys|tmux|screen"
    r"|apptainer|singularity|enroot|kubectl|oc|tini|dumb-init|trtllm-llmapi-launch|docker-compose"
)
_DOCKER_SWITCH = re.compile(r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|replace|quiet|.*-all)")
_SSH_VALUE_FLAG = re.compile(r"-\w*[BbcDEeFIiJLlmOopQRSWw]")
_ENTRY_POINTS = {r"(.*/)?vllm-openai[\w-]*([:@].*)?": "vllm", r".*llama\.cpp:server.*": "llama-server"}
_CONTINUATION = re.compile(
    r"[-–—{].*|\w[\w.-]*/[\w.:/-]+(?<!\.sh)(?<!\.py)", re.DOTALL
)  # a flag, JSON, a model or an image
_MAX_SCRIPTS = 50
_MAX_WORDS_IN_FRONT = 200


@dataclass(frozen=True)
class Container:
    image: str
    entry_point: Sequence[str] | None
    """None for the image's own."""
    arguments: Sequence[str]
    environment: Mapping[str, str]
    files: Files


class Finder:
    """Finds servers. It counts the scripts that it reads, because a script can run itself."""

    def __init__(self) -> None:
        self.scripts = 0
        self.others: list[list[str]] = []
        """The commands that started no server."""

    def in_script(self, text: str, environment: Mapping[str, str], files: Files) -> list[ServerInvocation]:
        self.scripts += 1
        if self.scripts > _MAX_SCRIPTS:
            raise CannotCheckError(f"The command runs more than {_MAX_SCRIPTS} scripts. Give only the server's line.")
        commands: list[SimpleCommand] = []
        try:
            commands.extend(shell.commands(text, environment, files))
        except Eagle3SpecError:
            # An error further on, such as in pasted output, does not keep an earlier server from starting.
            if not (lines := self._in_commands(commands)):
                raise
            return lines
        return self._in_commands(commands)

    def _in_commands(self, commands: list[SimpleCommand]) -> list[ServerInvocation]:
        lines: list[ServerInvocation] = []
        for head, *rest in _with_continuations(commands):
            found = self.in_command(head)
            if rest:
                broken = _break(rest)
                whole = replace(head, words=[word for word in (*head.words, *broken.lost) if word.strip()])
                found = found or [replace(line, is_started=False) for line in self.in_command(whole)]
                found = [replace(line, broken=line.broken or broken) for line in found]
            self.others += [] if found else [head.words]
            lines += found
        return lines

    def in_command(self, command: SimpleCommand) -> list[ServerInvocation]:
        """Look at each word in turn, because the flags of the programs in front are not known."""
        words, environment = command.words, dict(command.environment)
        for index, word in enumerate(words[:_MAX_WORDS_IN_FRONT]):
            inner = replace(command, words=words[index + 1 :], environment=environment)
            # Without arguments it is only a name, as in `sudo pkill llama-server`.
            if (start := _server_at(words, index)) and (index == 0 or words[index + start[1] :]):
                program, length = start
                return [
                    ServerInvocation(
                        program, words[index + length :], environment, command.files, earlier=[*self.others]
                    )
                ]
            if (lines := self._behind(word, inner)) is not None:
                return lines
            if index == 0 and not (
                _RUNNERS.fullmatch(_name(word)) or is_unresolved(word) or _name(word) in _CONTAINERS
            ):
                break
            if _name(word) == "sudo" and "-E" not in words:  # it may drop the caller's variables
                environment = {name: UNRESOLVED + name for name in environment}
            if assignment := re.fullmatch(r"(?:--export=(?:ALL,)?|--env=)?([A-Z_]\w*)=(.*)", word):
                environment[assignment[1]] = assignment[2]
        return self._in_text(command.stdin, command) if words[:1] in (["sbatch"], ["srun"]) else []

    def _behind(self, word: str, inner: SimpleCommand) -> list[ServerInvocation] | None:
        """The servers that this word starts in a shell or a container. None if it is no such word."""
        name, words = _name(word), inner.words
        if name in _SHELLS:
            scripts = (script for flag, script in pairwise(words) if re.fullmatch("-[a-z]*c", flag))
            file = next((item for item in words if not item.startswith("-")), "")
            return self._in_text(next(scripts, inner.files.written.get(inner.files.locate(file)) or inner.stdin), inner)
        if name in _CONTAINERS and "run" in words[:2] and words[0] != "compose":
            return self.in_container(_docker_run(words[words.index("run") + 1 :], inner))
        if name == "ssh":
            remote = replace(inner, words=_ssh_command(words), environment={})
            reads_script = not remote.words or (inner.stdin and _name(remote.words[0]) in _SHELLS)
            return self._in_text(inner.stdin, remote) if reads_script else self._in_joined(name, remote)
        if name == "eval":
            return self._in_joined(name, inner)
        script = inner.files.written.get(inner.files.locate(word)) if "/" in word or word.endswith(".sh") else None
        is_script = len(word.split()) > 2 and re.search("vllm|sglang|llama-server|trtllm-serve", word)
        return self._in_text(script or (word.removeprefix("--wrap=") if is_script else None), inner) or None

    def _in_text(self, text: str | None, command: SimpleCommand) -> list[ServerInvocation]:
        return self.in_script(text, command.environment, command.files) if text else []

    def _in_joined(self, program: str, command: SimpleCommand) -> list[ServerInvocation]:
        """ssh and eval join their arguments with spaces, and a shell splits that text again."""
        loses_quotes = len(command.words) > 1 and any(re.search(r"""[\s"']""", word) for word in command.words)
        lines = self._in_text(" ".join(command.words), command)
        return [replace(line, lost_quotes=program) if loses_quotes else line for line in lines]

    def in_container(self, container: Container) -> list[ServerInvocation]:
        words = [*(container.entry_point or ()), *container.arguments]
        own = next((name for image, name in _ENTRY_POINTS.items() if re.fullmatch(image, container.image)), None)
        lines = self.in_command(SimpleCommand(words, container.environment, container.files))
        if not lines and is_unresolved(container.image):  # it may stand for further flags of docker
            lines = self.in_command(SimpleCommand(["env", *words], container.environment, container.files))
        if own and container.entry_point is None:
            if lines:
                raise CannotCheckError(
                    "This image's entrypoint normally starts the server already, so it would get your server command "
                    "as arguments. Pass only the server's arguments, or override the entrypoint."
                )
            # The entry point of vLLM's image has been both the module and `vllm serve`.
            vllm: Program = "vllm module" if any(re.match("--model(=|$)", word) for word in words) else "vllm serve"
            lines = [
                ServerInvocation(
                    vllm if own == "vllm" else "llama-server", words, container.environment, container.files
                )
            ]
        tag = re.search(r"\b(vllm-openai[\w-]*|sglang):v(\d+\.\d+\.\d+(\.post\d+|rc\d+)?)\b", container.image)
        return [replace(line, version=tag[2]) if tag and tag[1][:4] == line.program[:4] else line for line in lines]


def _name(word: str) -> str:
    return word.rpartition("/")[2]


def _server_at(words: Sequence[str], index: int) -> tuple[Program, int] | None:
    """The server whose name begins at this word, and the number of words in that name."""
    for patterns, program in _STARTS.items():
        names = [_name(word) for word in words[index : index + len(patterns)]]
        if len(names) == len(patterns) and all(map(re.fullmatch, patterns, names)):
            return program, len(patterns)
    return None


def _with_continuations(commands: Iterable[SimpleCommand]) -> list[list[SimpleCommand]]:
    """Group each command with the lines after it that were meant to be a part of it."""
    groups: list[list[SimpleCommand]] = []
    for command in commands:
        first = command.words[0]
        is_program = (_server_at(command.words, 0) and first[0] != "-") or _RUNNERS.fullmatch(_name(first))
        is_next_line = not re.sub(r"#.*|[\s\\]", "", command.gap)
        follows_serve = groups and groups[-1][-1].words[-1] == "serve"
        if groups and is_next_line and (follows_serve or _CONTINUATION.fullmatch(first.strip())) and not is_program:
            groups[-1].append(command)
        else:
            groups.append([command])
    return groups


def _break(rest: list[SimpleCommand]) -> BrokenContinuation:
    gap, line = rest[0].gap, rest[0].gap_line
    lost = [word for command in rest for word in command.words]
    if re.match(r"[ \t]*\\[ \t]", gap):
        return BrokenContinuation(
            f"a space follows the backslash in line {line}", "End that line with the backslash.", lost
        )
    if "#" in gap:
        line += gap.partition("#")[0].count("\n")
        return BrokenContinuation(
            f"the comment in line {line} ends the command", "Delete the comment, or move it above.", lost
        )
    if "\\" in gap:
        return BrokenContinuation(f"an empty line after line {line} ends the command", "Delete the empty line.", lost)
    return BrokenContinuation(
        f"line {line} does not end with a backslash", "End each line but the last with a backslash.", lost
    )


def _ssh_command(words: Sequence[str]) -> list[str]:
    """The words after ssh's flags and the host."""
    rest, has_host = list(words), False
    while rest and (rest[0].startswith("-") or not has_host):
        has_host |= not rest[0].startswith("-")
        del rest[: 2 if _SSH_VALUE_FLAG.fullmatch(rest[0]) else 1]
    return rest


def _docker_flags(words: list[str]) -> Iterator[tuple[str, str]]:
    """Remove docker's own flags from the front of the list, and yield each with its value."""
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).partition("=")
        takes_next = not equals and not _DOCKER_SWITCH.fullmatch(name) and (name[1:2] == "-" or len(name) == 2)
        yield name, words.pop(0) if takes_next and words and not words[0].startswith("--") else value


def _docker_run(words: list[str], command: SimpleCommand) -> Container:
    flags = list(_docker_flags(words))
    # A variable in the place of the image holds further flags, if a flag or an image follows it.
    while len(words) > 1 and is_unresolved(words[0]) and re.match(r"-(?!-model)|.*(vllm-openai|sglang:)", words[1]):
        del words[0]
        flags += [("--env-file", ""), *_docker_flags(words)]
    environment: dict[str, str] = {}
    mounts: dict[str, str] = {}
    entry_point = None
    for name, value in flags:
        if name in ("-e", "--env"):
            key, equals, text = value.partition("=")
            environment[key] = text if equals else command.environment.get(key, UNRESOLVED + key)
        elif name == "--env-file":
            environment[ANY_VARIABLE] = ""
        elif name in ("-v", "--volume"):
            mounts |= mount(value)
        elif name == "--entrypoint":
            entry_point = [value] if value else []
    image = words.pop(0) if words else ""
    return Container(image, entry_point, words, environment, replace(command.files, mounts=mounts))


def mount(volume: str) -> dict[str, str]:
    """Read docker's OUTSIDE:INSIDE. The variable PWD stands for the working directory."""
    outside, *inside = re.sub(f"^{UNRESOLVED}PWD", ".", volume).split(":")
    return {inside[0]: outside} if inside and inside[0] else {}
