"""What the real loaders did with each draft of the matrix, by release.

In the files, each answer holds from the release beside it until the next answer.
"""

import json

from eagle3_spec.facts.releases import known_versions
from testkit import DATA

FOLDER = DATA / "loaders"
NOT_RUN = "not run"


def read_answers(engine):
    """The verdict by draft and release. A release that was not run is left out."""
    path, answers = FOLDER / f"{engine}.json", {}
    stored = json.loads(path.read_text()) if path.exists() else {"releases": [], "drafts": {}}
    for name, changes in stored["drafts"].items():
        answer, answers[name] = NOT_RUN, {}
        for version in stored["releases"]:
            answer = changes.get(version, answer)
            answers[name] |= {} if answer == NOT_RUN else {version: answer}
    return answers


def write_answers(engine, answers):
    versions = [version for version in known_versions(engine) if any(version in row for row in answers.values())]
    lines = []
    for name, row in answers.items():
        values = [row.get(version, NOT_RUN) for version in versions]
        changes = {
            version: new for version, old, new in zip(versions, [None, *values], values, strict=False) if old != new
        }
        lines.append(f"  {json.dumps(name)}: {json.dumps(changes)}")
    FOLDER.mkdir(exist_ok=True)
    drafts = ",\n".join(lines)
    (FOLDER / f"{engine}.json").write_text(
        f'{{\n "releases": {json.dumps(versions)},\n "drafts": {{\n{drafts}\n }}\n}}\n'
    )
