"""Find the servers in a Compose file, a Kubernetes manifest or a Dockerfile, or in an excerpt from such a file."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from eagle3_spec.engines.commandline import HAS_UNKNOWN_VARIABLES, UNRESOLVED, ServerInvocation
from eagle3_spec.engines.commandline.files import Files, InvalidYaml, UnreadableFile, load_yaml
from eagle3_spec.engines.commandline.programs import Container, ServerFinder, parse_volume
from eagle3_spec.engines.commandline.words import cannot_follow, split_words

_COMMAND_KEYS = ("command", "args", "entrypoint", "run")
_COMMAND_KEY = re.compile(rf"""\b({"|".join(_COMMAND_KEYS)})["']?:""")
_COMMENTS = r"(?:\s*#.*\n|\s*---\n)*+\s*"
_LIST_START = re.compile(rf"""{_COMMENTS}(- |\[\s*["'][^"']*["']\s*,)""")
_MAPPING_START = re.compile(rf"""{_COMMENTS}(\{{\s*"|["']?[\w.-]+["']?:(\s|$))""")
_DOCKERFILE_START = re.compile(rf"{_COMMENTS}(FROM|ARG|ENV|RUN|COPY|WORKDIR|EXPOSE|CMD|ENTRYPOINT)\s")
_COMPOSE_VARIABLE = re.compile(r"\$\$|\$\{(\w+)[^}]*\}|\$(\w+)")
_KUBERNETES_VARIABLE = re.compile(r"\$\(([A-Z_]\w*)\)")
# A flag, or a path that is not a script or a program.
_FLAG_OR_MODEL = re.compile(r"-|[\w.-]*/(?!.*(\.py|\.sh|/vllm|/python[\d.]*)$)")


def is_document(text: str) -> bool:
    """Return whether the text is a Dockerfile or YAML that contains a command, and not a shell script."""
    has_command_key = _MAPPING_START.match(text) and _COMMAND_KEY.search(text)
    return bool(has_command_key or _DOCKERFILE_START.match(text) or _LIST_START.match(text))


def servers_in_document(text: str, finder: ServerFinder) -> list[ServerInvocation]:
    if _DOCKERFILE_START.match(text):
        return finder.in_container(_dockerfile_container(text))
    try:
        documents = load_yaml(text, scalars_as_strings=True)
    except (InvalidYaml, UnreadableFile) as error:
        fix = "Correct the YAML, or pass only the part that starts the server."
        raise cannot_follow(f"the text {error}", fix) from None
    if len(documents) == 1 and any(isinstance(word, str) for word in _as_list(documents[0])):  # a bare list of words
        return _servers_in_service({"command": documents[0]}, finder)
    return [server for service in _services(documents, set()) for server in _servers_in_service(service, finder)]


def _services(node: object, seen: set[int]) -> Iterator[dict[str, Any]]:
    """Yield each mapping that has a command, such as a Compose service or a Kubernetes container."""
    if not isinstance(node, dict | list) or id(node) in seen:  # a YAML alias can lead to the same node twice
        return
    seen.add(id(node))
    if isinstance(node, dict):
        if any(isinstance(node.get(key), str | list) for key in _COMMAND_KEYS):
            yield _apply_merge_key(node)
            return
        node = [child for key, child in node.items() if not key.startswith("x-")]  # x- keys hold only templates
    for child in node:
        yield from _services(child, seen)


def _apply_merge_key(mapping: dict[str, Any]) -> dict[str, Any]:
    """Merge in the mappings that YAML's << key names. The mapping's own keys take precedence."""
    bases = mapping.get("<<")
    merged: dict[str, Any] = {}
    for base in reversed(bases if isinstance(bases, list) else [bases]):
        if isinstance(base, dict):
            merged |= _apply_merge_key(base)
    return merged | {key: value for key, value in mapping.items() if key != "<<"}


def _servers_in_service(service: Mapping[str, Any], finder: ServerFinder) -> list[ServerInvocation]:
    environment = _environment(service)
    files = Files(mounts=_mounts(service))
    image = _as_text(service.get("image"))
    command = service.get("command")

    # Without an image this may not be Compose, so a command with && or continued lines is read as a shell script.
    is_script = isinstance(command, str) and not image and re.search(r"\\\n|&&", command)
    if script := _as_text(command if is_script else service.get("run")):
        return finder.in_script(script, environment, files)

    # Kubernetes' command and args correspond to Compose's entrypoint and command.
    is_kubernetes = bool(service.keys() & {"args", "name", "env"}) and "entrypoint" not in service
    entry_point = _words(service, "command" if is_kubernetes else "entrypoint")
    arguments = _words(service, "args" if is_kubernetes else "command")
    words = _expand_variables([*(entry_point or ()), *(arguments or ())], environment, is_kubernetes)
    first_word = words[0] if words else ""

    # Without a key that only Compose has, a list that starts with a program is read as a Kubernetes command.
    has_compose_key = service.keys() & {"environment", "container_name", "volumes"}
    starts_program = isinstance(command, list) and not has_compose_key and re.search("python|sh$|^vllm$", first_word)
    if entry_point is not None or starts_program:
        return finder.in_container(Container(image, words, [], environment, files))

    # The excerpt may hold only a server's arguments. If it has --speculative-config, assume vLLM's image.
    has_vllm_flag = any(re.match("--speculative[-_]config", word) for word in words)
    if not image and has_vllm_flag and _FLAG_OR_MODEL.match(first_word):
        image = "vllm-openai"
    return finder.in_container(Container(image, None, words, environment, files))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _words(service: Mapping[str, Any], key: str) -> list[str] | None:
    """Return the words under a key, or None if the key is missing. Compose splits a string without running a shell."""
    value = service.get(key)
    if isinstance(value, str):
        try:
            return shlex.split(value)
        except ValueError:
            cause = f"the value of `{key}` ends inside a quoted string or after a backslash"
            raise cannot_follow(cause, "Pass the complete value.") from None
    if not all(isinstance(word, str) for word in _as_list(value)):
        raise cannot_follow(f"YAML reads an item of `{key}` as a mapping or a list", "Put that item in single quotes.")
    return value if isinstance(value, list) else None


def _expand_variables(words: list[str], environment: Mapping[str, str], is_kubernetes: bool) -> list[str]:
    """Fill in Kubernetes' $(NAME), and mark $NAME as unknown. A script after `sh -c` keeps $NAME for its shell."""
    expanded: list[str] = []
    for word in words:
        is_script = expanded and re.fullmatch("-[a-z]*c", expanded[-1])
        word = _KUBERNETES_VARIABLE.sub(lambda match: environment.get(match[1], UNRESOLVED + match[1]), word)
        if not is_script:
            word = _mark_variables(word)
        elif not is_kubernetes:
            word = word.replace("$$", "$")  # Compose's escape for a dollar sign
        expanded.append(word)
    return expanded


def _mark_variables(text: str) -> str:
    """Mark the variables that Compose or a template fills in as unknown."""
    return _COMPOSE_VARIABLE.sub(lambda match: "$" if match[0] == "$$" else UNRESOLVED + (match[1] or match[2]), text)


def _mounts(service: Mapping[str, Any]) -> dict[str, str]:
    mounts: dict[str, str] = {}
    for volume in _as_list(service.get("volumes")):
        mounts |= parse_volume(_mark_variables(_as_text(volume)))
    return mounts


def _environment(service: Mapping[str, Any]) -> dict[str, str]:
    """Return a service's variables, which can be a mapping, a list of NAME=VALUE, or a list of name and value keys."""
    environment = {HAS_UNKNOWN_VARIABLES: ""} if service.keys() & {"env_file", "envFrom"} else {}
    pairs: list[tuple[Any, Any]] = []
    for section in (service.get("environment"), service.get("env"), service.get("envs")):
        if isinstance(section, dict):
            pairs += _apply_merge_key(section).items()
        for entry in _as_list(section):
            if isinstance(entry, dict):
                pairs.append((entry.get("name"), entry.get("value")))
            else:
                pairs.append(_split_assignment(_as_text(entry)))
    for name, value in pairs:
        environment[_as_text(name)] = _mark_variables(_as_text(value)) or UNRESOLVED + _as_text(name)
    return environment


def _split_assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    return name, value


def _dockerfile_container(text: str) -> Container:
    """Return the container that the last stage of a Dockerfile starts."""
    # Docker drops comments and empty lines before it joins continued lines.
    text = re.sub(r"(?m)^[ \t]*(#.*)?\n", "", text + "\n")
    text = re.sub(r"\\[ \t]*\n", "", text)
    image = ""
    environment: dict[str, str] = {}
    commands: dict[str, list[str]] = {}
    for instruction, rest in re.findall(r"(?m)^[ \t]*([A-Z]+)[ \t]+(.*)", text):
        if instruction == "FROM":
            image = next((word for word in rest.split() if not word.startswith("--")), "")
            commands = {}
        elif instruction == "ENV" and (words := split_words(rest, environment)):
            if "=" in words[0]:
                environment |= map(_split_assignment, words)
            else:  # the form `ENV NAME VALUE`
                environment[words[0]] = " ".join(words[1:])
        elif instruction in ("CMD", "ENTRYPOINT"):
            commands[instruction] = _dockerfile_words(instruction, rest)
    return Container(image, commands.get("ENTRYPOINT"), commands.get("CMD", []), environment, Files())


def _dockerfile_words(instruction: str, text: str) -> list[str]:
    """Return the words of CMD or ENTRYPOINT, whose value is either a JSON list or a line for the shell."""
    if not text.startswith("["):
        return ["sh", "-c", text]
    try:
        words = json.loads(text)
    except ValueError:
        words = None
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        fix = 'Put each item in double quotes, and write \\" for a quote inside an item.'
        raise cannot_follow(f"the list after {instruction} is not a JSON list of strings", fix)
    return words
