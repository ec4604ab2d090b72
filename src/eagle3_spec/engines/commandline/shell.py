"""List the commands that a shell script would run, with its own variables filled in. Nothing is executed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from eagle3_spec.engines.commandline.files import Files
from eagle3_spec.engines.commandline.unresolved import ANY_VARIABLE, UNRESOLVED, UNRESOLVED_OUTPUT, UNRESOLVED_WORDS
from eagle3_spec.engines.commandline.words import here_document, one_word, split_words
from eagle3_spec.errors import CannotCheckError, UsageError

_LANGUAGE = tree_sitter.Language(tree_sitter_bash.language())
_SUBSTITUTIONS = ("command_substitution", "process_substitution", "arithmetic_expansion")
_BLOCKS = ("for_statement", "c_style_for_statement", "while_statement", "case_item", "function_definition", "subshell")
_CLAUSES = ("elif_clause", "else_clause")
_CHANGE_FILES = ("cp", "mv", "ln", "sed", "yq", "tee", "curl", "wget", "install")
_ASSIGNMENT = re.compile(rb"(export +)?(?<![\w-])(\w+)\+?=")
_ESCAPED_SPACE = re.compile(rb"\\[ \t]+\Z")
_CLOSED_QUOTES = re.compile(r"""(?s)(?:\\.|'[^']*'|"(?:[^"\\]|\\.)*"|(?<!\S)#[^\n]*|[^\\'"])*+""")


@dataclass(frozen=True)
class SimpleCommand:
    """One program with its arguments."""

    words: list[str]
    environment: Mapping[str, str]
    files: Files
    stdin: str | None = None
    """The text of its here-document."""
    gap: str = ";"
    """The text between the command before it and this one."""
    gap_line: int = 1
    """The number of the line in which that text begins."""


def commands(text: str, environment: Mapping[str, str], files: Files) -> Iterator[SimpleCommand]:
    """Yield the commands in order. A syntax error is raised when it is reached, as in bash."""
    source = _rewrite_for_tree_sitter(text).encode(errors="replace")
    script = _Script(source, environment, files)
    root = tree_sitter.Parser(_LANGUAGE).parse(source).root_node
    broken = next((node for node in root.children if node.has_error), root if root.has_error else None)
    # Bash runs no part of a line that has a syntax error.
    whole_lines = re.match(rb"(?s).*(?<!\\)\n", source[: broken.start_byte]) if broken else None
    end = whole_lines.end() if whole_lines else 0 if broken else len(source)
    for node in root.children:
        yield from script.visit(node) if node.end_byte <= end else ()
    if broken:
        raise _syntax_error(source, broken)


def _rewrite_for_tree_sitter(text: str) -> str:
    """Rewrite what tree-sitter reads differently from bash, in a way that means the same to bash."""
    text = re.sub(r"`#[^`\n]*`", "", text)  # a comment in backticks, which people put between continued lines
    text = re.sub(r"(?<!\\)\\\n*\Z", "", text)  # a continued line at the end
    text = re.sub(r"(?<=[^\s\\])\\\n#", "#", text)  # a # that continues a word, and so starts no comment
    return re.sub(r"(?<!\\)\n(?:\\\n)+", lambda found: found[0].replace("\\", ""), text)  # a line with only a backslash


def _syntax_error(source: bytes, node: Node) -> Exception:
    if not _CLOSED_QUOTES.fullmatch(source.decode()) and b"<<" not in source:
        return UsageError("The command ends inside a quoted string. Give all of it.")
    while inner := next((child for child in node.children if child.has_error), None):
        node = inner
    line = source.count(b"\n", 0, node.start_byte) + 1
    return CannotCheckError(
        f"It is not clear what the command runs, because line {line} is not understood as bash. "
        "Correct that line, or give only the part that starts the server."
    )


class _Script:
    def __init__(self, source: bytes, environment: Mapping[str, str], files: Files) -> None:
        self.source = source
        self.variables: dict[str, str | list[str]] = dict(environment)
        self.exported = set(environment)
        self.exports_all = False
        self.files = files
        self.end = 0
        """Where the last command ended."""

    def visit(self, node: Node, redirects: Sequence[Node] = ()) -> Iterator[SimpleCommand]:
        """Yield a node's commands. tree-sitter attaches a last command's redirects to its whole list or pipeline."""
        children = node.named_children
        if node.type == "command":
            yield from self._command(node, [*redirects, *filter(_is_redirect, children)])
        elif node.type in ("variable_assignment", "declaration_command", "unset_command"):
            self._declare(node)
        elif node.type == "redirected_statement":
            redirects = [*filter(_is_redirect, children), *redirects]
            for child in children:
                yield from self.visit(child, redirects)
        elif node.type == "if_statement" or node.type in _BLOCKS:
            yield from self._block(node)
        elif node.type not in _SUBSTITUTIONS:
            # After || or a test, a command may or may not run.
            is_conditional = node.type == "list" and bool(
                "||" in (child.type for child in node.children) or re.match(r"\[|test ", self._text(node))
            )
            for index, child in enumerate(children):
                passed_on = redirects if child == children[-1] and not _is_redirect(node) else ()
                with self._branch(is_conditional and index > 0):
                    yield from self.visit(child, passed_on)

    def _block(self, node: Node) -> Iterator[SimpleCommand]:
        clauses = [child for child in node.named_children if child.type in _CLAUSES]
        for branch in ([child for child in node.named_children if child not in clauses], *([item] for item in clauses)):
            with self._branch(True):
                self._forget_later_assignments(node)
                for child in branch:
                    yield from self.visit(child)

    def _forget_later_assignments(self, node: Node) -> None:
        """A function or a loop may run after assignments that come later in the script."""
        if name := node.child_by_field_name("variable"):
            self.variables.pop(self._text(name), None)
        if node.type == "function_definition" or node.type.endswith(("for_statement", "while_statement")):
            start, end = (node.end_byte, len(self.source)) if node.type == "function_definition" else node.byte_range
            for export, variable in _ASSIGNMENT.findall(self.source, start, min(end, start + 20_000)):
                self.variables.pop(variable.decode(), None)
                self.exported |= {variable.decode()} if export else set()

    @contextmanager
    def _branch(self, may_be_skipped: bool) -> Iterator[None]:
        """After code that may not run, what it has changed is not known."""
        variables, files = dict(self.variables) if may_be_skipped else {}, self.files
        yield
        if may_be_skipped:
            self.variables = {name: value for name, value in self.variables.items() if variables.get(name) == value}
            written = self.files.written.items()
            kept = {path: text if files.written.get(path) == text else None for path, text in written}
            self.files = replace(
                files, written=kept, folder=files.folder if self.files.folder == files.folder else UNRESOLVED
            )

    def _text(self, node: Node, start: int | None = None, end: int | None = None) -> str:
        """The source of a node, with a mark in place of each part that cannot be worked out."""
        parts, position = [], node.start_byte if start is None else start
        for child in node.children:
            if position <= child.start_byte < (end or node.end_byte):
                parts += [self.source[position : child.start_byte].decode(), self._part(child)]
                position = child.end_byte
        return "".join([*parts, self.source[position : end or node.end_byte].decode()])

    def _part(self, node: Node) -> str:
        if node.type in _SUBSTITUTIONS:
            return UNRESOLVED_OUTPUT
        if _is_redirect(node):
            return " "
        text = self._text(node)
        if node.type != "expansion" or re.fullmatch(r"\$\{(\w+(\[[@*]\])?|[@*])\}", text):
            return text
        found = re.match(r"\$\{\W?(\w*)(:?[-=?])?", text)
        name, has_default = found.groups() if found else ("", None)
        return f"${{{name}}}" if has_default and self.variables.get(name) else UNRESOLVED + name

    def _assignment(self, node: Node) -> tuple[str, str | list[str]]:
        name, _, text = self._text(node).partition("=")
        array = next((child for child in node.children if child.type == "array"), None)
        if array is None:
            value: str | list[str] = one_word(text, self.variables)
        else:
            items = (self._part(child) for child in array.named_children if child.type != "comment")
            value = split_words(" ".join(items), self.variables)
        if not (found := re.fullmatch(r"(\w+)(\+?)", name)):  # one element of an array
            return name.partition("[")[0], [UNRESOLVED_WORDS]
        if not found[2]:
            return name, value
        before = self.variables.get(found[1], UNRESOLVED + found[1])
        if isinstance(value, list):
            return found[1], [*([before] if isinstance(before, str) else before), *value]
        return found[1], before + value if isinstance(before, str) else UNRESOLVED + found[1]

    def _declare(self, node: Node) -> None:
        is_export = self.exports_all or bool(re.match(r"export\s|\w+\s+-\w*x", self._text(node)))
        for child in [node] if node.type == "variable_assignment" else node.named_children:
            name = self._part(child)
            if child.type == "variable_assignment":
                name, value = self._assignment(child)
                self.variables[name] = value
            elif node.type == "unset_command":
                self.variables[name] = ""
            self.exported |= {ANY_VARIABLE if UNRESOLVED in name else name} if is_export else set()

    def _command(self, node: Node, redirects: Sequence[Node]) -> Iterator[SimpleCommand]:
        values = {name: self.variables.get(name, UNRESOLVED + name) for name in self.exported}
        values |= (self._assignment(child) for child in node.children if child.type == "variable_assignment")
        name = node.child_by_field_name("name") or node
        texts = [self._text(node, name.start_byte)]
        redirects = [*redirects, *(child for item in redirects for child in item.children if _is_redirect(child))]
        for redirect in redirects:  # tree-sitter reads the arguments after a redirect as further destinations
            before = self.source[max(redirect.start_byte - 9, node.end_byte) : redirect.start_byte]
            texts += ["\\ "] if _ESCAPED_SPACE.search(before) else []
            destinations = redirect.children_by_field_name("destination")
            texts += [self._text(redirect, destinations[0].end_byte)] if destinations else []
            texts += map(self._part, redirect.children_by_field_name("argument"))
        end = max(item.end_byte for item in (node, *redirects))
        # tree-sitter skips a backslash before a space, and bash passes that space as an argument.
        trailing = re.compile(rb"(?:(?:[ \t]|\\\n)*\\[ \t])*").match(self.source, end)
        words = split_words(" ".join(texts) + (trailing[0].decode() if trailing else ""), self.variables)
        stdin = next((self._here_document(item) for item in redirects if item.type == "heredoc_redirect"), None)
        environment = {key: value for key, value in values.items() if isinstance(value, str)}
        gap, line = self.source[self.end : node.start_byte].decode(), self.source.count(b"\n", 0, self.end) + 1
        self.end = end
        if words:
            yield SimpleCommand(words, environment, self.files, stdin, gap, line)
            self._apply(words, stdin, redirects)

    def _here_document(self, redirect: Node) -> str:
        parts = {child.type: child for child in redirect.children}
        if (body := parts.get("heredoc_body")) is None:
            return ""
        start = self.source.rfind(b"\n", 0, body.start_byte) + 1
        if re.search(r"""['"\\]""", self._text(parts["heredoc_start"])):
            text = self.source[start : body.end_byte].decode()
        else:
            text = here_document(re.sub("`[^`]*`", UNRESOLVED_OUTPUT, self._text(body, start)), self.variables)
        return re.sub(r"(?m)^\t+", "", text) if "<<-" in parts else text

    def _apply(self, words: list[str], stdin: str | None, redirects: Sequence[Node]) -> None:
        """Note what a command changes for those that follow."""
        program, *arguments = words
        if program in ("cd", "pushd"):
            self.files = replace(self.files, folder=self.files.locate(arguments[-1] if arguments else "~"))
        if program in ("source", ".") and not "".join(arguments[:1]).endswith("activate"):
            self.exported.add(ANY_VARIABLE)
        self.exports_all |= program == "set" and "-a" in arguments
        for argument in arguments[:20] if program in _CHANGE_FILES else ():
            self.files = self.files.write(argument, stdin if program == "tee" else None, "-a" in arguments)
        for argument in arguments if program in ("read", "mapfile", "readarray") else ():
            self.variables.pop(argument, None)
        for redirect in redirects:
            operator = re.match(r"1?(>>?)(?!&)", self._text(redirect))
            if operator and (destination := redirect.child_by_field_name("destination")):
                path = one_word(self._part(destination), self.variables)
                self.files = self.files.write(path, _output(program, arguments, stdin), operator[1] == ">>")


def _is_redirect(node: Node) -> bool:
    return node.type.endswith("_redirect")


def _output(program: str, arguments: list[str], stdin: str | None) -> str | None:
    """What a command prints, for the usual ways to write a config file. None for any other command."""
    if program == "cat" and not arguments:
        return stdin
    if program == "echo" and arguments[:1] == ["-e"]:
        program, arguments = "printf", [" ".join(arguments[1:]) + "\\n"]
    if program == "echo" and not "".join(arguments).startswith("-"):
        return " ".join(arguments) + "\n"
    if program != "printf" or not arguments or re.search(r"%[^s]|\\[^n]", arguments[0]):
        return None
    template, *values = arguments
    template = template.replace("\\n", "\n")
    if template.count("%s") == 1:
        return "".join(template.replace("%s", value) for value in values[:1000])
    return None if values or "%" in template else template
