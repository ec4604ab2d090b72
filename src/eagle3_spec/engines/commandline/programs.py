"""Find the servers that a script starts, also behind wrappers such as env, srun, ssh, bash -c and docker run."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from eagle3_spec.engines.commandline import (
    HAS_UNKNOWN_VARIABLES,
    UNRESOLVED,
    BrokenContinuation,
    Program,
    ServerInvocation,
    is_unresolved,
    shell,
)
from eagle3_spec.engines.commandline.files import Files
from eagle3_spec.engines.commandline.shell import SimpleCommand
from eagle3_spec.errors import CannotCheckError, Eagle3SpecError

# The words that start each server, as regular expressions. Each word is matched without its folder.
_SERVER_NAMES: dict[tuple[str, ...], Program] = {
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
_CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
# The programs that run their arguments as another command.
_WRAPPERS = re.compile(
    r"python[\d.]*(\.exe)?|env|nohup|sudo|timeout|exec|time|nice|ionice|chrt|taskset|numactl|stdbuf|setsid|unbuffer"
    r"|uvx?|poetry|pipenv|pixi|pdm|conda|mamba|micromamba|srun|sbatch|salloc|mpirun|mpiexec|torchrun|nsys|tmux|screen"
    r"|apptainer|singularity|enroot|kubectl|oc|tini|dumb-init|trtllm-llmapi-launch|docker-compose"
)
# The docker flags that take no value.
_DOCKER_SWITCH = re.compile(r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|replace|quiet|.*-all)")
_SSH_FLAG_WITH_VALUE = re.compile(r"-\w*[BbcDEeFIiJLlmOopQRSWw]")
_IMAGE_TAG = re.compile(r"\b(?P<name>vllm-openai[\w-]*|sglang):v(?P<version>\d+\.\d+\.\d+(\.post\d+|rc\d+)?)\b")
# A flag, JSON, a model or an image. A line that starts with such a word was meant to continue the previous line.
_CONTINUATION_WORD = re.compile(r"(?s)[-–—{].*|\w[\w.-]*/[\w.:/-]+(?<!\.sh)(?<!\.py)")
_MAX_SCRIPTS = 50
_MAX_WORDS_BEFORE_SERVER = 200


@dataclass(frozen=True)
class Container:
    """A container, as `docker run`, Compose, Kubernetes or a Dockerfile describes it."""

    image: str
    entry_point: Sequence[str] | None
    """The words that override the image's entrypoint, or None if the image's own entrypoint runs."""
    arguments: Sequence[str]
    environment: Mapping[str, str]
    files: Files


class ServerFinder:
    """A search through one pasted text. Each `in_...` method returns the servers that its argument starts."""

    def __init__(self) -> None:
        self.script_count = 0  # limited, because a script can run itself
        self.other_commands: list[list[str]] = []
        """The words of each command so far that did not start a server."""

    def in_script(self, text: str, environment: Mapping[str, str], files: Files) -> list[ServerInvocation]:
        self.script_count += 1
        if self.script_count > _MAX_SCRIPTS:
            raise CannotCheckError(
                f"The command runs more than {_MAX_SCRIPTS} scripts. Pass only the line that starts the server."
            )
        commands: list[SimpleCommand] = []
        try:
            commands.extend(shell.commands(text, environment, files))
        except Eagle3SpecError:
            # An error further down, for example in pasted log output, does not stop an earlier server from starting.
            if servers := self._in_commands(commands):
                return servers
            raise
        return self._in_commands(commands)

    def _in_commands(self, commands: list[SimpleCommand]) -> list[ServerInvocation]:
        all_servers: list[ServerInvocation] = []
        for command, *cut_off_lines in _group_broken_lines(commands):
            servers = self._in_command(command)
            if cut_off_lines:
                broken = _explain_break(cut_off_lines)
                if not servers:  # the server's name may come after the break
                    all_words = [word for word in (*command.words, *broken.lost_words) if word.strip()]
                    servers = self._in_command(replace(command, words=all_words))
                    servers = [replace(server, would_start=False) for server in servers]
                servers = [replace(server, broken_line=server.broken_line or broken) for server in servers]
            if not servers:
                self.other_commands.append(command.words)
            all_servers += servers
        return all_servers

    def _in_command(self, command: SimpleCommand) -> list[ServerInvocation]:
        """Try each word in turn as the start of a server, because the flags of the wrappers are not known."""
        words = command.words
        environment = dict(command.environment)
        for index, word in enumerate(words[:_MAX_WORDS_BEFORE_SERVER]):
            if server_name := _server_name_at(words, index):
                program, name_length = server_name
                arguments = words[index + name_length :]
                if arguments or index == 0:  # `sudo pkill llama-server` only mentions the server
                    earlier = list(self.other_commands)
                    return [ServerInvocation(program, arguments, environment, command.files, earlier_commands=earlier)]
            rest = replace(command, words=words[index + 1 :], environment=environment)
            if (servers := self._in_nested(word, rest)) is not None:
                return servers
            name = _basename(word)
            if index == 0 and not (_WRAPPERS.fullmatch(name) or name in _CONTAINER_TOOLS or is_unresolved(word)):
                break  # this program does not run its arguments as a command
            if name == "sudo" and "-E" not in words:  # sudo may drop the caller's variables
                environment = {variable: UNRESOLVED + variable for variable in environment}
            if assignment := re.fullmatch(r"(?:--export=(?:ALL,)?|--env=)?([A-Z_]\w*)=(.*)", word):
                environment[assignment[1]] = assignment[2]
        reads_script_from_stdin = words[:1] in (["sbatch"], ["srun"])
        return self._in_nested_script(command.stdin, command) if reads_script_from_stdin else []

    def _in_nested(self, word: str, rest: SimpleCommand) -> list[ServerInvocation] | None:
        """Return the servers in the shell, script or container that `word` starts, or None if it starts none of these.

        `rest` is the part of the command after `word`.
        """
        name = _basename(word)
        arguments = rest.words
        if name in _SHELLS:
            inline_scripts = (script for flag, script in pairwise(arguments) if re.fullmatch("-[a-z]*c", flag))
            path = next((argument for argument in arguments if not argument.startswith("-")), "")
            return self._in_nested_script(next(inline_scripts, rest.files.written_text(path) or rest.stdin), rest)
        if name in _CONTAINER_TOOLS and "run" in arguments[:2] and arguments[0] != "compose":
            return self.in_container(_parse_docker_run(arguments[arguments.index("run") + 1 :], rest))
        if name == "ssh":
            remote = replace(rest, words=_remote_words(arguments), environment={})
            if not remote.words or (rest.stdin and _basename(remote.words[0]) in _SHELLS):
                return self._in_nested_script(rest.stdin, remote)
            return self._in_joined_words(name, remote)
        if name == "eval":
            return self._in_joined_words(name, rest)
        # The word may be the path of a script that an earlier command wrote, or a quoted script as in `tmux new '...'`.
        script = rest.files.written_text(word) if "/" in word or word.endswith(".sh") else None
        if not script and len(word.split()) > 2 and re.search("vllm|sglang|llama-server|trtllm-serve", word):
            script = word.removeprefix("--wrap=")
        return self._in_nested_script(script, rest) or None

    def _in_nested_script(self, script: str | None, caller: SimpleCommand) -> list[ServerInvocation]:
        return self.in_script(script, caller.environment, caller.files) if script else []

    def _in_joined_words(self, wrapper: str, command: SimpleCommand) -> list[ServerInvocation]:
        """Follow ssh or eval, which join their arguments with spaces and let a shell split that text again."""
        servers = self._in_nested_script(" ".join(command.words), command)
        if len(command.words) > 1 and any(re.search(r"""[\s"']""", word) for word in command.words):
            return [replace(server, quotes_removed_by=wrapper) for server in servers]
        return servers

    def in_container(self, container: Container) -> list[ServerInvocation]:
        words = [*(container.entry_point or ()), *container.arguments]
        command = SimpleCommand(words, container.environment, container.files)
        servers = self._in_command(command)
        if not servers and is_unresolved(container.image):
            # The variable may hold docker flags, so the real command may start at any later word, as it can after env.
            servers = self._in_command(replace(command, words=["env", *words]))
        if container.entry_point is None and (program := _image_entry_point(container.image, words)):
            if servers:
                raise CannotCheckError(
                    "This image's entrypoint normally starts the server already, so it would get your server command "
                    "as arguments. Pass only the server's arguments, or override the entrypoint."
                )
            servers = [ServerInvocation(program, words, container.environment, container.files)]
        if tag := _IMAGE_TAG.search(container.image):
            engine = tag["name"].partition("-")[0]
            for index, server in enumerate(servers):
                if server.program.startswith(engine):
                    servers[index] = replace(server, image_version=tag["version"])
        return servers


def _basename(word: str) -> str:
    return word.rpartition("/")[2]


def _server_name_at(words: Sequence[str], index: int) -> tuple[Program, int] | None:
    """Return the server whose name starts at this word, and the number of words in its name."""
    for patterns, program in _SERVER_NAMES.items():
        names = [_basename(word) for word in words[index : index + len(patterns)]]
        if len(names) == len(patterns) and all(map(re.fullmatch, patterns, names)):
            return program, len(patterns)
    return None


def _image_entry_point(image: str, arguments: Sequence[str]) -> Program | None:
    """Return the server that an image's own entrypoint starts, or None if it is not known to start a server."""
    if re.fullmatch(r"(.*/)?vllm-openai[\w-]*([:@].*)?", image):
        # Older images run the Python module, and newer images run `vllm serve`. Assume the one that fits the arguments.
        return "vllm module" if any(re.match("--model(=|$)", word) for word in arguments) else "vllm serve"
    return "llama-server" if re.fullmatch(r".*llama\.cpp:server.*", image) else None


def _group_broken_lines(commands: Iterable[SimpleCommand]) -> list[list[SimpleCommand]]:
    """Group each command with the following lines that were meant to continue it, but that bash runs separately."""
    groups: list[list[SimpleCommand]] = []
    for command in commands:
        first = command.words[0]
        is_program = (_server_name_at(command.words, 0) and first[0] != "-") or _WRAPPERS.fullmatch(_basename(first))
        is_on_next_line = not re.sub(r"#.*|[\s\\]", "", command.gap)  # there is no ; or && between the commands
        follows_serve = groups and groups[-1][-1].words[-1] == "serve"
        is_argument = (follows_serve or _CONTINUATION_WORD.fullmatch(first.strip())) and not is_program
        if groups and is_on_next_line and is_argument:
            groups[-1].append(command)
        else:
            groups.append([command])
    return groups


def _explain_break(cut_off_lines: list[SimpleCommand]) -> BrokenContinuation:
    gap = cut_off_lines[0].gap
    line = cut_off_lines[0].gap_line
    if re.match(r"[ \t]*\\[ \t]", gap):
        cause = f"a space follows the backslash on line {line}"
        fix = "Delete everything after that backslash."
    elif "#" in gap:
        line += gap.partition("#")[0].count("\n")
        cause = f"the comment on line {line} ends the command"
        fix = "Delete the comment, or move it above the command."
    elif "\\" in gap:
        cause = f"an empty line after line {line} ends the command"
        fix = "Delete the empty line."
    else:
        cause = f"line {line} does not end with a backslash"
        fix = "End every line except the last with a backslash."
    return BrokenContinuation(cause, fix, [word for command in cut_off_lines for word in command.words])


def _remote_words(ssh_arguments: Sequence[str]) -> list[str]:
    """Return the words after ssh's own flags and the host."""
    rest = list(ssh_arguments)
    has_host = False
    while rest and (rest[0].startswith("-") or not has_host):
        has_host |= not rest[0].startswith("-")
        del rest[: 2 if _SSH_FLAG_WITH_VALUE.fullmatch(rest[0]) else 1]
    return rest


def _pop_docker_flags(words: list[str]) -> Iterator[tuple[str, str]]:
    """Remove docker's own flags from the front of the list, and yield (name, value) for each."""
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).partition("=")
        # A longer name with a single dash, such as -p80:80, already includes its value.
        needs_value = not equals and not _DOCKER_SWITCH.fullmatch(name) and (name.startswith("--") or len(name) == 2)
        if needs_value and words and not words[0].startswith("--"):
            value = words.pop(0)
        yield name, value


def _parse_docker_run(words: list[str], command: SimpleCommand) -> Container:
    flags = list(_pop_docker_flags(words))
    # A variable that is followed by a flag or an image is not the image. It holds flags, which may set any variable.
    while len(words) > 1 and is_unresolved(words[0]) and re.match(r"-(?!-model)|.*(vllm-openai|sglang:)", words[1]):
        del words[0]
        flags += [("--env-file", ""), *_pop_docker_flags(words)]
    environment: dict[str, str] = {}
    mounts: dict[str, str] = {}
    entry_point = None
    for name, value in flags:
        if name in ("-e", "--env"):
            variable, equals, text = value.partition("=")
            environment[variable] = text if equals else command.environment.get(variable, UNRESOLVED + variable)
        elif name == "--env-file":
            environment[HAS_UNKNOWN_VARIABLES] = ""
        elif name in ("-v", "--volume"):
            mounts |= parse_volume(value)
        elif name == "--entrypoint":
            entry_point = [value] if value else []
    image = words.pop(0) if words else ""
    return Container(image, entry_point, words, environment, replace(command.files, mounts=mounts))


def parse_volume(volume: str) -> dict[str, str]:
    """Turn docker's HOST_PATH:CONTAINER_PATH into an entry of `Files.mounts`. $PWD means the working directory."""
    host_path, _, rest = re.sub(f"^{UNRESOLVED}PWD", ".", volume).partition(":")
    container_path = rest.partition(":")[0]
    return {container_path: host_path} if container_path else {}
