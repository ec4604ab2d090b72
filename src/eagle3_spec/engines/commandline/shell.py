"""List the commands that a shell script would run, with the script's own variables filled in. Nothing is executed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from eagle3_spec.engines.commandline import (
    HAS_UNKNOWN_VARIABLES,
    UNRESOLVED,
    UNRESOLVED_OUTPUT,
    UNRESOLVED_WORDS,
    UnclosedQuote,
)
from eagle3_spec.engines.commandline.files import Files
from eagle3_spec.engines.commandline.words import cannot_follow, expand_here_document, expand_word, split_words

_LANGUAGE = tree_sitter.Language(tree_sitter_bash.language())
# The node types of tree-sitter's bash grammar.
_SUBSTITUTIONS = ("command_substitution", "process_substitution", "arithmetic_expansion")
_LOOPS = ("for_statement", "c_style_for_statement", "while_statement")
_BLOCKS = (*_LOOPS, "if_statement", "case_item", "function_definition", "subshell")
_CLAUSES = ("elif_clause", "else_clause")

_PROGRAMS_THAT_WRITE_FILES = ("cp", "mv", "ln", "sed", "yq", "tee", "curl", "wget", "install")
_ASSIGNMENT = re.compile(rb"(export +)?(?<![\w-])(\w+)\+?=")
_ESCAPED_SPACE_AT_END = re.compile(rb"\\[ \t]+\Z")
_ESCAPED_SPACES = re.compile(rb"(?:(?:[ \t]|\\\n)*\\[ \t])*")
_BALANCED_QUOTES = re.compile(r"""(?s)(?:\\.|'[^']*'|"(?:[^"\\]|\\.)*"|(?<!\S)#[^\n]*|[^\\'"])*+""")


@dataclass(frozen=True)
class SimpleCommand:
    """One program with its arguments."""

    words: list[str]
    environment: Mapping[str, str]
    files: Files
    stdin: str | None = None
    """The text of the command's here-document."""
    gap: str = ";"
    """The source text between the previous command and this command."""
    gap_line: int = 1
    """The number of the line on which the gap starts."""


def commands(text: str, environment: Mapping[str, str], files: Files) -> Iterator[SimpleCommand]:
    """Yield the commands in order. As in bash, a syntax error is raised only after the lines before it."""
    source = _rewrite_for_tree_sitter(text).encode(errors="replace")
    root = tree_sitter.Parser(_LANGUAGE).parse(source).root_node
    invalid_node = next((node for node in (*root.children, root) if node.has_error), None)
    valid_end = len(source)
    if invalid_node:  # bash runs no part of a line that has a syntax error
        earlier_lines = re.match(rb"(?s).*(?<!\\)\n", source[: invalid_node.start_byte])
        valid_end = earlier_lines.end() if earlier_lines else 0
    script = _Script(source, environment, files)
    for node in root.children:
        if node.end_byte <= valid_end:
            yield from script.visit(node)
    if invalid_node:
        raise _syntax_error(source, invalid_node)


def _rewrite_for_tree_sitter(text: str) -> str:
    """Replace the constructs that tree-sitter parses incorrectly with text that means the same to bash."""
    text = re.sub(r"`#[^`\n]*`", "", text)  # a comment in backticks, which people put between continued lines
    text = re.sub(r"(?<!\\)\\\n*\Z", "", text)  # a backslash at the very end
    text = re.sub(r"(?<=[^\s\\])\\\n#", "#", text)  # a # that continues a word, and so does not start a comment
    return re.sub(r"(?<!\\)\n(?:\\\n)+", lambda match: match[0].replace("\\", ""), text)  # a line with only a backslash


def _syntax_error(source: bytes, node: Node) -> Exception:
    if not _BALANCED_QUOTES.fullmatch(source.decode()) and b"<<" not in source:
        return UnclosedQuote("The command ends inside a quoted string. Close the quote, or pass the complete command.")
    while invalid_child := next((child for child in node.children if child.has_error), None):
        node = invalid_child
    line = source.count(b"\n", 0, node.start_byte) + 1
    fix = "Correct that line, or pass only the part that starts the server."
    return cannot_follow(f"line {line} could not be parsed as bash", fix)


class _Script:
    """A walk through a script's syntax tree that keeps track of its variables and of the files that it writes."""

    def __init__(self, source: bytes, environment: Mapping[str, str], files: Files) -> None:
        self.source = source
        self.variables: dict[str, str | list[str]] = dict(environment)
        self.exported = set(environment)
        self.exports_all = False  # true after `set -a`
        self.files = files
        self.last_command_end = 0

    def visit(self, node: Node, redirects: Sequence[Node] = ()) -> Iterator[SimpleCommand]:
        """Yield the commands in a node. `redirects` come from enclosing nodes, and belong to the last command."""
        children = node.named_children
        if node.type == "command":
            yield from self._visit_command(node, [*redirects, *filter(_is_redirect, children)])
        elif node.type in ("variable_assignment", "declaration_command", "unset_command"):
            self._declare(node)
        elif node.type == "redirected_statement":
            redirects = [*filter(_is_redirect, children), *redirects]
            for child in children:
                yield from self.visit(child, redirects)
        elif node.type in _BLOCKS:
            yield from self._visit_block(node)
        elif node.type not in _SUBSTITUTIONS:
            # After || or after a test, a command may or may not run.
            is_conditional = node.type == "list" and bool(
                "||" in (child.type for child in node.children) or re.match(r"\[|test ", self._text(node))
            )
            for index, child in enumerate(children):
                # tree-sitter attaches the last command's redirects to the whole list or pipeline.
                gets_redirects = child == children[-1] and not _is_redirect(node)
                with self._optional_branch() if is_conditional and index > 0 else nullcontext():
                    yield from self.visit(child, redirects if gets_redirects else ())

    def _visit_block(self, node: Node) -> Iterator[SimpleCommand]:
        """Yield the commands in every branch of a block, because it is unknown which branch runs."""
        body = [child for child in node.named_children if child.type not in _CLAUSES]
        clauses = [[child] for child in node.named_children if child.type in _CLAUSES]
        for branch in (body, *clauses):
            with self._optional_branch():
                self._forget_later_assignments(node)
                for child in branch:
                    yield from self.visit(child)

    def _forget_later_assignments(self, block: Node) -> None:
        """Forget the variables that are assigned further down, because a function or a loop body may run after that."""
        if loop_variable := block.child_by_field_name("variable"):
            self.variables.pop(self._text(loop_variable), None)
        if block.type == "function_definition":
            start, end = block.end_byte, len(self.source)
        elif block.type in _LOOPS:
            start, end = block.byte_range
        else:
            return
        for export, name in _ASSIGNMENT.findall(self.source, start, min(end, start + 20_000)):  # limited for speed
            self.variables.pop(name.decode(), None)
            if export:
                self.exported.add(name.decode())

    @contextmanager
    def _optional_branch(self) -> Iterator[None]:
        """Enclose code that may not run. Afterwards, every variable, file or folder that it changed is unknown."""
        old_variables = dict(self.variables)
        old_files = self.files
        yield
        self.variables = {name: value for name, value in self.variables.items() if old_variables.get(name) == value}
        written = {
            path: text if old_files.written.get(path) == text else None for path, text in self.files.written.items()
        }
        folder = old_files.folder if self.files.folder == old_files.folder else UNRESOLVED
        self.files = replace(old_files, written=written, folder=folder)

    def _text(self, node: Node, start: int | None = None) -> str:
        """Return the source of a node from the byte `start` on, with a marker in place of each unknown part."""
        parts = []
        position = node.start_byte if start is None else start
        for child in node.children:
            if position <= child.start_byte < node.end_byte:
                parts += [self.source[position : child.start_byte].decode(), self._text_or_marker(child)]
                position = child.end_byte
        return "".join([*parts, self.source[position : node.end_byte].decode()])

    def _text_or_marker(self, node: Node) -> str:
        """Return the source of a node, or a marker if only a running shell could know the node's value."""
        if node.type in _SUBSTITUTIONS:
            return UNRESOLVED_OUTPUT
        if _is_redirect(node):
            return " "
        text = self._text(node)
        if node.type != "expansion" or re.fullmatch(r"\$\{(\w+(\[[@*]\])?|[@*])\}", text):
            return text
        # Of the expansions with an operator, only ${NAME:-default} and the like are known, and only if NAME is set.
        match = re.match(r"\$\{\W?(\w*)(:?[-=?])?", text)
        name, has_default = match.groups() if match else ("", None)
        return f"${{{name}}}" if has_default and self.variables.get(name) else UNRESOLVED + name

    def _assignment(self, node: Node) -> tuple[str, str | list[str]]:
        """Return the name of the variable that an assignment sets, and its new value."""
        left_side, _, right_side = self._text(node).partition("=")
        array = next((child for child in node.children if child.type == "array"), None)
        if array is None:
            value: str | list[str] = expand_word(right_side, self.variables)
        else:
            elements = (self._text_or_marker(child) for child in array.named_children if child.type != "comment")
            value = split_words(" ".join(elements), self.variables)
        if not (match := re.fullmatch(r"(\w+)(\+?)", left_side)):  # NAME[i]=... makes the whole array unknown
            return left_side.partition("[")[0], [UNRESOLVED_WORDS]
        name, appends = match.groups()
        if not appends:
            return name, value
        old_value = self.variables.get(name, UNRESOLVED + name)  # for NAME+=..., either side may be an array
        if isinstance(old_value, str):
            return name, [old_value, *value] if isinstance(value, list) else old_value + value
        return name, old_value + value if isinstance(value, list) else UNRESOLVED + name

    def _declare(self, node: Node) -> None:
        """Apply an assignment, or a command such as export, local, declare or unset."""
        is_export = self.exports_all or bool(re.match(r"export\s|\w+\s+-\w*x", self._text(node)))  # or declare -x
        for child in [node] if node.type == "variable_assignment" else node.named_children:
            name = self._text_or_marker(child)
            if child.type == "variable_assignment":
                name, value = self._assignment(child)
                self.variables[name] = value
            elif node.type == "unset_command":
                self.variables[name] = ""
            if is_export:
                self.exported.add(HAS_UNKNOWN_VARIABLES if UNRESOLVED in name else name)

    def _visit_command(self, node: Node, redirects: Sequence[Node]) -> Iterator[SimpleCommand]:
        variables = {name: self.variables.get(name, UNRESOLVED + name) for name in self.exported}
        variables |= (self._assignment(child) for child in node.children if child.type == "variable_assignment")
        environment = {name: value for name, value in variables.items() if isinstance(value, str)}

        nested_redirects = [child for redirect in redirects for child in redirect.children if _is_redirect(child)]
        redirects = [*redirects, *nested_redirects]
        end = max(part.end_byte for part in (node, *redirects))
        words = split_words(self._command_text(node, redirects, end), self.variables)
        here_documents = (redirect for redirect in redirects if redirect.type == "heredoc_redirect")
        stdin = next(map(self._here_document, here_documents), None)

        gap = self.source[self.last_command_end : node.start_byte].decode()
        gap_line = self.source.count(b"\n", 0, self.last_command_end) + 1
        self.last_command_end = end
        if words:
            yield SimpleCommand(words, environment, self.files, stdin, gap, gap_line)
            program, *arguments = words
            self._update_variables(program, arguments)
            self._update_files(program, arguments, stdin, redirects)

    def _command_text(self, node: Node, redirects: Sequence[Node], end: int) -> str:
        """Return the source of a command's program and arguments, without its assignments and redirects.

        This corrects two differences from bash. tree-sitter reads the arguments after a redirect as a part of the
        redirect. It also skips a backslash that is followed by a space, whereas bash passes that space as an argument.
        """
        program = node.child_by_field_name("name") or node
        parts = [self._text(node, program.start_byte)]
        for redirect in redirects:
            before = self.source[max(redirect.start_byte - 9, node.end_byte) : redirect.start_byte]
            if _ESCAPED_SPACE_AT_END.search(before):
                parts.append("\\ ")
            if destinations := redirect.children_by_field_name("destination"):
                parts.append(self._text(redirect, destinations[0].end_byte))
            parts += map(self._text_or_marker, redirect.children_by_field_name("argument"))
        trailing = _ESCAPED_SPACES.match(self.source, end)
        return " ".join(parts) + (trailing[0].decode() if trailing else "")

    def _here_document(self, redirect: Node) -> str:
        parts = {child.type: child for child in redirect.children}
        if (body := parts.get("heredoc_body")) is None:
            return ""
        start = self.source.rfind(b"\n", 0, body.start_byte) + 1
        if re.search(r"""['"\\]""", self._text(parts["heredoc_start"])):  # after <<'EOF', nothing is expanded
            text = self.source[start : body.end_byte].decode()
        else:
            text = expand_here_document(re.sub("`[^`]*`", UNRESOLVED_OUTPUT, self._text(body, start)), self.variables)
        return re.sub(r"(?m)^\t+", "", text) if "<<-" in parts else text

    def _update_variables(self, program: str, arguments: list[str]) -> None:
        activates_venv = arguments and arguments[0].endswith("activate")
        if program in ("source", ".") and not activates_venv:  # any other sourced script may export any variable
            self.exported.add(HAS_UNKNOWN_VARIABLES)
        elif program == "set" and "-a" in arguments:
            self.exports_all = True
        elif program in ("read", "mapfile", "readarray"):
            for name in arguments:
                self.variables.pop(name, None)

    def _update_files(self, program: str, arguments: list[str], stdin: str | None, redirects: Sequence[Node]) -> None:
        """Record how a command changes the working directory and the files that later commands see."""
        if program in ("cd", "pushd"):
            self.files = replace(self.files, folder=self.files.host_path(arguments[-1] if arguments else "~"))
        elif program in _PROGRAMS_THAT_WRITE_FILES:
            for path in arguments[:20]:  # any argument may be the file that is written
                self.files = self.files.write(path, stdin if program == "tee" else None, append="-a" in arguments)
        for redirect in redirects:
            operator = re.match(r"1?(>>?)(?!&)", self._text(redirect))  # standard output goes to a file
            if operator and (destination := redirect.child_by_field_name("destination")):
                path = expand_word(self._text_or_marker(destination), self.variables)
                self.files = self.files.write(path, _output(program, arguments, stdin), append=operator[1] == ">>")


def _is_redirect(node: Node) -> bool:
    return node.type.endswith("_redirect")


def _output(program: str, arguments: list[str], stdin: str | None) -> str | None:
    """Return what a simple use of cat, echo or printf prints, or None for any other command."""
    if program == "cat" and not arguments:
        return stdin
    if program == "echo" and arguments[:1] == ["-e"]:
        return _printf_output(" ".join(arguments[1:]) + "\\n", [])
    if program == "echo" and not "".join(arguments).startswith("-"):
        return " ".join(arguments) + "\n"
    if program == "printf" and arguments:
        return _printf_output(arguments[0], arguments[1:])
    return None


def _printf_output(template: str, values: list[str]) -> str | None:
    """Return what printf prints, or None if the template uses more than newlines and a single %s."""
    if re.search(r"%[^s]|\\[^n]", template):
        return None
    template = template.replace("\\n", "\n")
    if template.count("%s") == 1:
        return "".join(template.replace("%s", value) for value in values[:1000])
    return None if values or "%" in template else template
