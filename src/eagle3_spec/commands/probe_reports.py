"""Read the stored output of `probe --format json`, and recognise the draft that a report was measured on."""

from hashlib import sha256
from pathlib import Path

from pydantic import ValidationError

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.errors import UsageError
from eagle3_spec.io.arrays import tensor_bytes
from eagle3_spec.io.locate import SourceLike
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import listing, printable

_MAX_REPORT_BYTES = 16 * 2**20
_HASHED_BYTES = 16_384


def weights_id(draft: Checkpoint) -> str:
    """Return a hash of the start of each matrix. It differs between checkpoints, and `fix` leaves it unchanged.

    The embedding table is left out, because `fix` may drop it. Stored reports contain this hash, so never change it.
    """
    layout = draft.layout
    digest = sha256()
    for name, tensor in sorted(layout.tensors.items()):
        if layout.table[name].kind == "matrix" and name != EMBEDDING:
            stored = draft.stored_tensors.get(tensor.name, tensor)
            digest.update(tensor_bytes(draft.source, stored, 0, min(stored.nbytes, _HASHED_BYTES)))
    return digest.hexdigest()[:32]


def read_probe_reports(source: SourceLike) -> list[ProbeReport]:
    try:
        with Path(source).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_REPORT_BYTES).strip()
        # A file has one report on each line, unless a tool such as jq has spread one report over several lines.
        documents = [text] if text.startswith("{\n") else filter(str.strip, text.split("\n"))
        reports = [ProbeReport.model_validate_json(document) for document in documents]
    except OSError as error:
        raise UsageError(printable(f"The probe report {source} cannot be read: {error.strerror}.")) from None
    except (ValidationError, ValueError, TypeError, RuntimeError):
        reports = []
    if not reports:
        raise UsageError(
            printable(f"{source} is not a probe report. Save the output of `probe --format json` as UTF-8.")
        )
    return reports


def report_for_path(reports: list[ProbeReport], draft: str) -> ProbeReport:
    """Return the only report or, from a ranking of several drafts, the report of the draft at this path."""
    matching = [report for report in reports if Path(report.source).absolute() == Path(draft).absolute()]
    if len(reports) > 1 and not matching:
        drafts = listing(report.source for report in reports)
        raise UsageError(printable(f"--probe has the reports of {drafts}. Give one of those as the draft."))
    return (matching or reports)[0]
