"""The eagle3-spec command. Nothing is imported until `main` runs, so that Ctrl-C is handled from the start."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_INTERRUPTED = 130


def main(argv: "Sequence[str] | None" = None) -> int:
    try:
        from eagle3_spec.cli.dispatch import dispatch

        return dispatch(argv)
    except KeyboardInterrupt:
        if sys.stderr:  # if standard error is closed, print would write to standard output
            print("eagle3-spec: Interrupted.", file=sys.stderr)
        return _INTERRUPTED
