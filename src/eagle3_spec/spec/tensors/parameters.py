"""Count parameters from the tensor table."""

from eagle3_spec.report.validation import Parameters
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.table import EMBEDDING, MAPS, Row, tensor_table, usual_rows


def counted_rows(spec: DraftSpec, layout: Layout | None) -> list[Row]:
    """The required tensors, and the optional ones that are stored."""
    if layout is None:
        return usual_rows(spec)
    return [row for name, row in tensor_table(spec, layout.tensors).items() if row.required or name in layout.tensors]


def count_parameters(spec: DraftSpec, layout: Layout | None) -> Parameters:
    rows = counted_rows(spec, layout)
    total = sum(row.elements for row in rows)
    maps = sum(row.elements for row in rows if row.name in MAPS)
    return Parameters(
        total=total,
        weights=total - maps,
        vocab_maps=maps,
        stored=sum(tensor.elements for tensor in (*layout.tensors.values(), *layout.unknown)) if layout else None,
        assumed=None if layout else _assumption(rows),
    )


def _assumption(rows: list[Row]) -> str:
    names = {row.name for row in rows}
    maps = "both vocabulary maps" if "d2t" in names else "no vocabulary maps"
    return f"a head, {maps} and {'an' if EMBEDDING in names else 'no'} embedding table"
