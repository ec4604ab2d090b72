"""Give no result from files that changed while they were read, as when a trainer saves over them."""

from collections.abc import Iterator
from contextlib import contextmanager

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.locate import Location
from eagle3_spec.wording import listing, printable


@contextmanager
def unchanged(*locations: Location | None) -> Iterator[None]:
    """A change outranks any error from the block, which it may have caused."""
    try:
        yield
    except Exception:
        _refuse_changes(locations)
        raise
    _refuse_changes(locations)


def _refuse_changes(locations: tuple[Location | None, ...]) -> None:
    for location in filter(None, locations):
        if names := location.source.changed_files():
            fact = f"{location.label} changed while it was read ({listing(names)}), so there is no result."
            raise CannotCheckError(printable(f"{fact} Run again once nothing writes to it.")) from None
