"""Write the reports of `validate`, in the format and to the place that its flags name."""

import os
import re
from pathlib import Path

from eagle3_spec.cli import console
from eagle3_spec.errors import UsageError
from eagle3_spec.io.jsondoc import MAX_CONFIG_BYTES
from eagle3_spec.io.output import replace_file
from eagle3_spec.render.jsonlines import render_json
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.render.text import render_problems, render_text
from eagle3_spec.report.validation import Report

FORMATS = ("text", "json", "sarif", "junit", "github", "markdown")
_HUB_CACHE = re.compile(r"/models--[^/]+/(snapshots|blobs|refs)/")
_MODEL_FILE_NAME = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|index\.json)|(.*[-_])?(config|tokenizer)\.json", re.IGNORECASE
)
# JSON, perhaps after a byte-order mark or a comment, with a model's key. In a JSON report, such quotes are escaped.
_MODEL_CONFIG = re.compile(
    rb'(?s)(\xef\xbb\xbf)?\s*(\{|//|/\*).*?"(architectures|model_type|hidden_size|vocab_size)"\s*:'
)


def check_output(output: Path, inputs: list[Path]) -> None:
    """Check the path before the validation starts, so that no work is lost to a wrong one. An input may be a folder."""
    try:
        if _is_input(output, inputs):
            what = "an input of this run, or lies in a checkpoint"
            raise UsageError(f"--output {output} is {what}, and those are never written to. Name another place.")
        if output.is_dir():
            raise UsageError(f"--output {output} is a folder. Name a file.")
        if output.is_file() and (content := _model_file(output)):
            raise UsageError(f"--output {output} would replace {content}. Name another file for the report.")
        output.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        raise UsageError(f"--output {output} cannot be written: {error}. Name another place.") from None


def _model_file(path: Path) -> str | None:
    """Say what an existing file is, if it belongs to a model. A report may replace any other text file."""
    if any(_MODEL_FILE_NAME.fullmatch(name) for name in (path.name, path.resolve().name)):
        return "a model's weights, config or tokenizer"
    with path.open("rb") as file:
        start = file.read(MAX_CONFIG_BYTES)
    if b"\0" in start:
        return "a binary file, which may hold weights"
    return "a model's config" if _MODEL_CONFIG.match(start) else None


def _is_input(output: Path, inputs: list[Path]) -> bool:
    # Check the path both with and without following it: in the Hub's cache, a checkpoint's files are links.
    places = (output.resolve(), output.parent.resolve() / output.name)
    if any(_HUB_CACHE.search(place.as_posix()) or any(map(place.is_relative_to, inputs)) for place in places):
        return True
    # An input may also be a link to the output.
    files = (file for path in inputs for file in (path, *path.glob("*")))
    return output.exists() and any(file.exists() and file.samefile(output) for file in files)


def emit(reports: list[Report], form: str, output: Path | None, quiet: bool) -> None:
    text = _render(reports, form) if output is None and form != "text" else _shown(reports, quiet)
    try:
        console.write(text)
    finally:  # the file is written even if standard output cannot be
        if output is not None:
            replace_file(output, _render(reports, form).encode())
    if form == "github":
        _append("GITHUB_STEP_SUMMARY", reports, "markdown")


def _shown(reports: list[Report], quiet: bool) -> str:
    return (render_problems if quiet else render_text)(reports, console.terminal())


def set_step_outputs(reports: list[Report]) -> None:
    _append("EAGLE3_SPEC_STEP_OUTPUTS", reports, "outputs")  # action.yml sets it


def _append(variable: str, reports: list[Report], form: str) -> None:
    if path := os.environ.get(variable):
        try:
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(_render(reports, form) + "\n")
        except OSError as error:  # only this file is lost, which must not change the exit status
            console.write_stderr(f"Cannot write {path}, which {variable} names: {error.strerror}.")


def _render(reports: list[Report], form: str) -> str:
    if form in ("text", "json"):
        return render_json(reports) if form == "json" else render_text(reports, Terminal())
    from eagle3_spec.render import github, junit, markdown, sarif  # kept off the usual path, for start-up time

    if form in ("junit", "markdown"):
        return junit.render_junit(reports) if form == "junit" else markdown.render_markdown(reports)
    if form == "outputs":
        return github.step_outputs(reports)
    root = Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd()).resolve()
    return sarif.render_sarif(reports, root) if form == "sarif" else github.render_github(reports, root)
