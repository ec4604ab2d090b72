"""eagle3-spec schema"""

import argparse
from typing import TYPE_CHECKING

from eagle3_spec.cli import console, status
from eagle3_spec.spec import schemas

if TYPE_CHECKING:
    from eagle3_spec.cli.arguments import AddCommand


def register(add_command: "AddCommand") -> None:
    parser = add_command("schema", "Print a JSON Schema, or the tensor table.", run)
    parser.add_argument("name", metavar="NAME", help=", ".join(schemas.NAMES))


def run(arguments: argparse.Namespace) -> int:
    console.write(schemas.schema_text(arguments.name))
    return status.PASSED
