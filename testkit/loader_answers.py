"""Read and write what the engines' real loaders did with each draft of the matrix, by release.

To keep the files short, a draft lists a release only if the answer differs from that of the release before.
"""

import json

from eagle3_spec.facts.releases import known_versions
from testkit import DATA

FOLDER = DATA / "loaders"
NOT_RUN = "not run"


def read_answers(engine):
    """Return the verdicts by draft name and then by version, leaving out the releases that were not run."""
    path = FOLDER / f"{engine}.json"
    answers = {}
    stored = json.loads(path.read_text()) if path.exists() else {"releases": [], "drafts": {}}
    for name, changes in stored["drafts"].items():
        answer = NOT_RUN
        answers[name] = {}
        for version in stored["releases"]:
            answer = changes.get(version, answer)
            if answer != NOT_RUN:
                answers[name][version] = answer
    return answers


def write_answers(engine, answers):
    """Store verdicts in the form that `read_answers` returns, with one line for each draft."""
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
