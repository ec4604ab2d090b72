"""Write the reports of `validate`, in the format and to the place that its flags name."""

import os
from pathlib import Path

from eagle3_spec.cli import console
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.render.jsonlines import render_json
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.render.text import render_text
from eagle3_spec.report.validation import Report

FORMATS = ("text", "json", "sarif", "junit", "github", "markdown")


def check_output(output: Path, protected: list[Path]) -> None:
    """Check the path before the validation starts, so that no work is lost to a wrong one."""
    try:
        # Check the path both with and without following it: in the Hub's cache, a checkpoint's files are links.
        places = (output.resolve(), output.parent.resolve() / output.name)
        if any(place.is_relative_to(path) for place in places for path in protected):
            raise UsageError(f"--output {output} lies in a checkpoint, which is never written to. Name another place.")
        if output.is_dir():
            raise UsageError(f"--output {output} is a folder. Name a file.")
        output.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        raise UsageError(f"--output {output} cannot be written: {error}. Name another place.") from None


def emit(reports: list[Report], form: str, output: Path | None) -> None:
    if output is None:
        console.write(_render(reports, form, console.terminal()))
    else:
        console.write(render_text(reports, console.terminal()))
        _write(output, _render(reports, form, Terminal()), "w")
    if form == "github" and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        try:
            _write(Path(summary), _render(reports, "markdown", Terminal()) + "\n", "a")
        except CannotCheckError as error:  # only the summary is lost, which must not change the exit status
            console.write_stderr(str(error))


def _render(reports: list[Report], form: str, terminal: Terminal) -> str:
    if form in ("text", "json"):
        return render_json(reports) if form == "json" else render_text(reports, terminal)
    from eagle3_spec.render import github, junit, markdown, sarif  # kept off the usual path, for start-up time

    if form in ("junit", "markdown"):
        return junit.render_junit(reports) if form == "junit" else markdown.render_markdown(reports)
    root = Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd()).resolve()
    return sarif.render_sarif(reports, root) if form == "sarif" else github.render_github(reports, root)


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise CannotCheckError(f"Cannot write {path}: {error.strerror}. Name another place.") from None
