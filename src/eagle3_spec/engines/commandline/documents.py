"""Find the servers in a Compose file, a Kubernetes manifest or a Dockerfile, or in a part of one."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from eagle3_spec.engines.commandline import ServerInvocation
from eagle3_spec.engines.commandline.files import Files, InvalidYaml, Unreadable, load_yaml
from eagle3_spec.engines.commandline.programs import Container, Finder, mount
from eagle3_spec.engines.commandline.unresolved import ANY_VARIABLE, UNRESOLVED
from eagle3_spec.engines.commandline.words import split_words
from eagle3_spec.errors import CannotCheckError

_COMMAND_KEYS = ("command", "args", "entrypoint", "run")
_COMMENTS = r"(?:\s*#.*\n|\s*---\n)*+\s*"
_LIST = re.compile(rf"""{_COMMENTS}(- |\[\s*["'][^"']*["']\s*,)""")
_MAPPING = re.compile(rf"""{_COMMENTS}(\{{\s*"|["']?[\w.-]+["']?:(\s|$))""")
_COMMAND_KEY = re.compile(rf"""\b({"|".join(_COMMAND_KEYS)})["']?:""")
_DOCKERFILE = re.compile(rf"{_COMMENTS}(FROM|ARG|ENV|RUN|COPY|WORKDIR|EXPOSE|CMD|ENTRYPOINT)\s")
_VARIABLE = re.compile(r"\$\$|\$\{(\w+)[^}]*\}|\$(\w+)")


def is_document(text: str) -> bool:
    """Whether the text is YAML with a command in it, or a Dockerfile."""
    return bool(_DOCKERFILE.match(text) or _LIST.match(text) or (_MAPPING.match(text) and _COMMAND_KEY.search(text)))


def in_document(text: str, finder: Finder) -> list[ServerInvocation]:
    if _DOCKERFILE.match(text):
        return _in_dockerfile(text, finder)
    try:
        documents = load_yaml(text, keeps_text=True)
    except (InvalidYaml, Unreadable) as error:
        raise _cannot_follow(f"it {error}", "Correct it, or give only the part that starts the server.") from None
    is_bare_list = (
        len(documents) == 1 and isinstance(documents[0], list) and any(isinstance(item, str) for item in documents[0])
    )
    entries = [{"command": documents[0]}] if is_bare_list else _entries(documents, set())
    return [line for entry in entries for line in _in_entry(entry, finder)]


def _cannot_follow(cause: str, fix: str) -> CannotCheckError:
    return CannotCheckError(f"It is not clear what the command runs, because {cause}. {fix}")


def _entries(value: object, seen: set[int]) -> Iterator[dict[str, Any]]:
    """Each mapping that has a command. An alias may lead to the same mapping again."""
    if not isinstance(value, dict | list) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, dict) and any(isinstance(value.get(key), str | list) for key in _COMMAND_KEYS):
        yield _merged(value)
        return
    children = [item for key, item in value.items() if not key.startswith("x-")] if isinstance(value, dict) else value
    for child in children:
        yield from _entries(child, seen)


def _merged(mapping: dict[str, Any]) -> dict[str, Any]:
    """Apply YAML's merge key, which names one mapping or a list of them. The mapping's own keys win."""
    bases = mapping.get("<<")
    result: dict[str, Any] = {}
    for base in reversed(bases if isinstance(bases, list) else [bases]):
        result |= _merged(base) if isinstance(base, dict) else {}
    return result | {key: value for key, value in mapping.items() if key != "<<"}


def _in_entry(entry: Mapping[str, Any], finder: Finder) -> list[ServerInvocation]:
    environment, image, command = _environment(entry), _text(entry.get("image")), entry.get("command")
    volumes = [_interpolated(item) for item in _items(entry.get("volumes")) if isinstance(item, str)]
    files = Files(mounts={inside: outside for volume in volumes for inside, outside in mount(volume).items()})
    # With no image this may not be Compose, so text with && or continued lines is treated as a shell script.
    is_script = isinstance(command, str) and not image and re.search(r"\\\n|&&", command)
    if script := _text(command if is_script else entry.get("run")):
        return finder.in_script(script, environment, files)
    is_kubernetes = bool(entry.keys() & {"args", "name", "env"}) and "entrypoint" not in entry
    first, second = ("command", "args") if is_kubernetes else ("entrypoint", "command")
    entry_point, arguments = _words(entry, first), _words(entry, second) or []
    words = [*(entry_point or ()), *arguments]
    for index, word in enumerate(words):
        is_shell_text = index > 0 and re.fullmatch("-[a-z]*c", words[index - 1])
        word = re.sub(r"\$\(([A-Z_]\w*)\)", lambda found: environment.get(found[1], UNRESOLVED + found[1]), word)
        words[index] = word if is_shell_text and is_kubernetes else _interpolated(word, bool(is_shell_text))
    # With no key that only Compose has, a list that starts with a program is treated as a Kubernetes command.
    names_program = isinstance(command, list) and not entry.keys() & {"environment", "container_name", "volumes"}
    if entry_point is not None or (names_program and re.search("python|sh$|^vllm$", "".join(words[:1]))):
        return finder.in_container(Container(image, words, [], environment, files))
    # With no image, assume vLLM if --speculative-config is present.
    if not image and re.match(r"-|[\w.-]*/(?!.*(\.py|\.sh|/vllm|/python[\d.]*)$)", "".join(words[:1])):
        image = "vllm-openai" if any(re.match("--speculative[-_]config", word) for word in words) else ""
    return finder.in_container(Container(image, None, words, environment, files))


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _words(entry: Mapping[str, Any], key: str) -> list[str] | None:
    """Compose splits a string at spaces and line breaks, and runs no shell."""
    if isinstance(value := entry.get(key), str):
        try:
            return shlex.split(value)
        except ValueError:
            raise _cannot_follow(f"{key} ends inside a quoted string or after a backslash", "Give all of it.") from None
    if not all(isinstance(item, str) for item in _items(value)):
        raise _cannot_follow(f"YAML reads an item of {key} as a mapping or a list", "Put that item in single quotes.")
    return value if isinstance(value, list) else None


def _interpolated(word: str, is_shell_text: bool = False) -> str:
    """Mark the variables that Compose or a template fills in. The text for a shell keeps them."""
    if is_shell_text:
        return word.replace("$$", "$")
    return _VARIABLE.sub(lambda found: "$" if found[0] == "$$" else UNRESOLVED + (found[1] or found[2]), word)


def _environment(entry: Mapping[str, Any]) -> dict[str, str]:
    environment = {ANY_VARIABLE: ""} if entry.keys() & {"env_file", "envFrom"} else {}
    for given in (entry.get("environment"), entry.get("env"), entry.get("envs")):
        pairs: list[tuple[Any, Any]] = list(_merged(given).items()) if isinstance(given, dict) else []
        for item in _items(given):
            pairs.append(
                (item.get("name"), item.get("value")) if isinstance(item, dict) else _text(item).partition("=")[::2]
            )
        environment |= {_text(name): _interpolated(_text(value)) or UNRESOLVED + _text(name) for name, value in pairs}
    return environment


def _in_dockerfile(text: str, finder: Finder) -> list[ServerInvocation]:
    """Docker drops comments and empty lines before it joins continued lines."""
    text = re.sub(r"\\[ \t]*\n", "", re.sub(r"(?m)^[ \t]*(#.*)?\n", "", text + "\n"))
    image, environment, parts = "", dict[str, str](), dict[str, list[str]]()
    for keyword, rest in re.findall(r"(?m)^[ \t]*([A-Z]+)[ \t]+(.*)", text):
        if keyword == "FROM":
            image, parts = next((word for word in rest.split() if not word.startswith("--")), ""), {}
        elif keyword == "ENV":
            words = split_words(rest, environment)
            pairs = [word.partition("=")[::2] for word in words] if "=" in "".join(words[:1]) else []
            environment |= pairs or {name: " ".join(words[1:]) for name in words[:1]}
        elif keyword in ("CMD", "ENTRYPOINT"):
            parts[keyword] = _exec_form(keyword, rest)
    return finder.in_container(Container(image, parts.get("ENTRYPOINT"), parts.get("CMD", []), environment, Files()))


def _exec_form(keyword: str, text: str) -> list[str]:
    if not text.startswith("["):
        return ["sh", "-c", text]
    try:
        words = json.loads(text)
    except ValueError:
        words = None
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        fix = 'Put each item in double quotes, and write \\" for a quote inside an item.'
        raise _cannot_follow(f"the list after {keyword} is not a JSON list of strings", fix)
    return words
