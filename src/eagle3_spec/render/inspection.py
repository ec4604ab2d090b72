"""The output of `inspect`: the spec sheet of one draft, or of several side by side."""

import io
from collections.abc import Collection, Iterator

from eagle3_spec.algorithms import DEFAULT_ALGORITHM, algorithm_named, format_label
from eagle3_spec.io.containers import container_of
from eagle3_spec.render.markup import escape, fenced, table
from eagle3_spec.render.summary import draft_names, engine_label
from eagle3_spec.render.terminal import Terminal, bar, safe_line
from eagle3_spec.render.vocab import describe_scripts
from eagle3_spec.report.inspection import COMPONENTS, Inspection
from eagle3_spec.report.launch import Launch
from eagle3_spec.wording import count, size

_DIFFERS = "≠"
_LABEL_WIDTH = 27
_ABSENT = "–"
_DROP_EMBEDDING = ", which `eagle3-spec fix --drop-embedding` removes"


def _differ(cells: list[str]) -> bool:
    # A percentage and its bar change whenever the total does, so only the count in front of them is compared.
    return len({cell.strip().split("  ")[0] for cell in cells}) > 1


def _value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() else f"{value:g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _parameters(sheet: Inspection, largest: int, bar_width: int) -> dict[str, str]:
    """Return each component's count, share and bar. A negative `bar_width` means that only the counts fit."""
    total = sheet.parameters.total
    width = len(f"{total:,}")
    cells = {}
    for name, number in sheet.components.items():
        with_share = f"{number:>{width},}  {number / total:>4.0%} {bar(number / largest, bar_width)}".rstrip()
        cells[name] = with_share if bar_width >= 0 else f"{number:,}"
    return cells | {"total": f"{total:,}"}


def _memory(sheet: Inspection) -> dict[str, str]:
    cells = {} if sheet.weights_bytes is None else {"weights": size(sheet.weights_bytes)}
    cells["KV cache"] = f"{sheet.kv_cache_bytes_per_token:,} bytes/token"
    if target_bytes := sheet.target_kv_cache_bytes_per_token:
        cells["KV cache"] += f", {sheet.kv_cache_bytes_per_token / target_bytes:.0%} of the target's {target_bytes:,}"
    if (memory := sheet.memory) is None:
        return cells
    if not memory.splits:
        return cells | {"GPUs": f"{memory.tp}, but the draft cannot be split over that many"}
    cells["GPUs"] = f"{memory.tp}"
    cells["weights on each GPU"] = size(memory.weights_bytes)
    if memory.cached_tokens:
        cells["cache on each GPU"] = f"{size(memory.cache_bytes)} for {count(memory.cached_tokens, 'token')}"
        cells["total on each GPU"] = size(memory.total_bytes)
    return cells


def _sections(sheet: Inspection, largest: int, bar_width: int) -> dict[str, dict[str, str]]:
    vocabulary = f"{sheet.draft_vocab_size:,} of {sheet.vocab_size:,} ({sheet.draft_vocab_size / sheet.vocab_size:.0%})"
    assumed = "  (assumed)" if sheet.parameters.assumed else ""
    ids = {f"layer ids, {place}": str(values) for place, values in sheet.aux_ids.items()}
    algorithm = algorithm_named(sheet.algorithm)
    if not ids and sheet.aux_states:
        fallback = "use their default" if algorithm.has_default_taps else "guess"
        ids = {"layer ids in the config": f"none, so the engines {fallback}"}
    summary = {
        "commit": sheet.revision,
        "algorithm": None if algorithm is DEFAULT_ALGORITHM else algorithm.title,
        "trainer format": format_label(sheet.dialect),
        "config schema": (sheet.contract or "none") if algorithm is DEFAULT_ALGORITHM else None,
    }
    is_config_only = len(sheet.files) == 1 and not container_of(next(iter(sheet.files)))
    if sheet.errors:
        summary["findings"] = (
            f"{count(sheet.errors, 'error')}, which `eagle3-spec validate` describes. Any size below that the config "
            "has wrong is taken from the weights."
        )
    return {
        "Checkpoint": {label: text for label, text in summary.items() if text},
        "Files": {"config.json" if is_config_only else name: size(n) for name, n in sheet.files.items()},
        "Architecture": {key: _value(value) for key, value in sheet.architecture.items() if value is not None},
        "Inputs and outputs": {
            "number of taps": str(sheet.aux_states),
            **ids,
            **({"taps": str(sheet.taps)} if sheet.taps else {}),
            "draft vocabulary": vocabulary,
            **({"scripts": describe_scripts(sheet.scripts)} if sheet.scripts else {}),
            "embedding": sheet.embedding + (_DROP_EMBEDDING if sheet.embedding_is_copy else assumed),
            "lm_head": sheet.head + assumed,
        },
        "Parameters": _parameters(sheet, largest, bar_width),
        "Memory": _memory(sheet),
    }


def _rows(sheets: list[Inspection], bar_width: int) -> dict[str, dict[str, list[str]]]:
    """Return the rows of each section. A row is a label, and a cell for each sheet."""
    largest = max(number for sheet in sheets for number in sheet.components.values())
    columns = [_sections(sheet, largest, bar_width) for sheet in sheets]
    result = {}
    for section in columns[0]:
        order = [*COMPONENTS, "total"] if section == "Parameters" else _merged([list(c[section]) for c in columns])
        labels = [label for label in order if any(label in column[section] for column in columns)]
        result[section] = {label: [column[section].get(label, _ABSENT) for column in columns] for label in labels}
    return result


def _merged(lists: list[list[str]]) -> list[str]:
    """Merge lists of labels. Each label appears once, after the label that precedes it in its own list."""
    merged: list[str] = []
    for labels in lists:
        for index, label in enumerate(labels):
            if label not in merged:
                merged.insert(merged.index(labels[index - 1]) + 1 if index else len(merged), label)
    return merged


def _titles(sheets: list[Inspection]) -> list[str]:
    """Return the column titles. To save room, they omit the parts of the paths that all sources share."""
    paths = [sheet.source.rstrip("/").split("/") for sheet in sheets]
    names = [parts[-1] for parts in paths]
    if len(set(names)) == len(sheets) > 1:
        return names
    while len(sheets) > 1 and all(len(parts) > 1 and parts[0] == paths[0][0] for parts in paths):
        paths = [parts[1:] for parts in paths]
    return ["/".join(parts) for parts in paths]


def _launches(sheets: list[Inspection]) -> list[tuple[str, Launch]]:
    return [
        (engine_label(launch) + (f", {title}" if len(sheets) > 1 else ""), launch)
        for sheet, title in zip(sheets, _titles(sheets), strict=True)
        for launch in sheet.launch.values()
    ]


def _refusal(launch: Launch) -> str:
    return f"This engine cannot serve the draft as it was trained, with any flags. {'. '.join(launch.obstacles)}."


def sheets_text(sheets: list[Inspection], terminal: Terminal) -> str:
    from rich.console import Console  # rich is slow to import
    from rich.table import Table
    from rich.text import Text

    width = terminal.width or 10_000
    grid = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    grid.add_column(max_width=terminal.width and _LABEL_WIDTH, no_wrap=True)
    for title in _titles(sheets):
        grid.add_column(Text(safe_line(title)), overflow="fold")
    bar_width = min((width - _LABEL_WIDTH) // len(sheets) - 22, 24)  # leave 22 characters for the count and the share
    for section, rows in _rows(sheets, bar_width).items():
        grid.add_row(Text(section, "bold blue"))
        for label, cells in rows.items():
            heading = f"{_DIFFERS if _differ(cells) else ' '} {safe_line(label)}"
            grid.add_row(*map(Text, [heading, *map(safe_line, cells)]), style="yellow" if _differ(cells) else "")
    output = io.StringIO()
    system = "standard" if terminal.colour else None
    Console(file=output, width=width, force_terminal=terminal.colour, color_system=system).print(grid)  # type: ignore[arg-type]
    lines = [line.rstrip() for line in output.getvalue().splitlines()]
    for title, launch in _launches(sheets):
        lines += ["", terminal.paint(title, "blue"), launch.command or terminal.paragraph(_refusal(launch), 2)]
        lines += [terminal.paragraph(note, 2) for note in launch.notes]
    # Wrapping a long cell can move "::" to the start of a line, where GitHub would read it as a command.
    return "".join(f"{safe_line(line) if line.lstrip().startswith('::') else line}\n" for line in lines)


def sheet_tables(sheets: list[Inspection], without: Collection[str] = ()) -> Iterator[str]:
    """Yield a Markdown table for each section, apart from those in `without`."""
    titles = [escape(title) for title in _titles(sheets)]
    for section, rows in _rows(sheets, bar_width=12).items():
        if section in without:
            continue
        body = []
        for label, cells in rows.items():
            heading = f"**{escape(label)}** {_DIFFERS}" if _differ(cells) else escape(label)
            body.append([heading, *(escape(" ".join(cell.split())) for cell in cells)])
        yield table([section, *(titles if len(sheets) > 1 else [""])], body)


def sheets_markdown(sheets: list[Inspection]) -> str:
    """Return Markdown that can be published, because it shows no local folder."""
    names = draft_names(sheets)
    sheets = [sheet.model_copy(update={"source": name}) for sheet, name in zip(sheets, names, strict=True)]
    blocks = list(sheet_tables(sheets))
    for title, launch in _launches(sheets):
        blocks += [f"**{escape(title)}**", fenced(launch.command, "sh") if launch.command else escape(_refusal(launch))]
        blocks += map(escape, launch.notes)
    return "\n\n".join(blocks) + "\n"
