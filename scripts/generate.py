"""Write the generated files. With --check, fail if one is stale."""

import argparse
import sys
from pathlib import Path

from eagle3_spec.spec import schemas
from scripts.export import document, json_text
from scripts.reference import PAGES

ROOT = Path(__file__).resolve().parent.parent


def generated() -> dict[Path, str]:
    files = {ROOT / "schemas" / f"{name}.json": json_text(document(name)) + "\n" for name in schemas.NAMES}
    return files | {ROOT / "docs" / "reference" / f"{name}.md": write() for name, write in PAGES.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    stale = {path: text for path, text in generated().items() if not path.exists() or path.read_text("utf-8") != text}
    for path, text in stale.items():
        if check:
            print(f"{path.relative_to(ROOT)} is stale. Run `make generate`.", file=sys.stderr)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    return int(check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
