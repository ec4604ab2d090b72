"""Store what the engines' own parsers make of generated argument lists.

python conformance/parser_answers.py [ENGINE ...]
"""

import json
import random
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "derive"), str(ROOT / "src")]

from flags import ask_parser

from eagle3_spec.facts.parsers import load_parser, parsed_releases

_LINES = 400
_SETTINGS = '{"method": "eagle3", "model": "d", "num_speculative_tokens": 3}'
# The word after --config is the text of that file.
_STARTS = {
    "vllm": [
        *[["t", "--speculative-config", _SETTINGS]] * 8,
        ["--model", "t", f"--speculative_config={_SETTINGS}"],
        ["--port", "1", "--model=t", "-sc", _SETTINGS],
        ["t", "--model", "u"],
        ["--served-model-name", "n", "--trust-remote-code", "t"],
        ["t", "--speculative-config.model", "e", "--speculative-config.num_speculative_tokens=2"],
        ["t", "--speculative-config.model", "e", "--speculative-config", _SETTINGS],
        ["t", "--speculative-config", _SETTINGS.replace('"', "'")],
        ["t", "--config", f"speculative-config: '{_SETTINGS}'\ntensor_parallel_size: 4\ntrust-remote-code: true"],
        ["t", "-tp", "2", "--config", f"speculative-config: {_SETTINGS}\ntensor-parallel-size: 4\nmodel: u"],
        ["--config", "model: t\ntrust-remote-code: false\nserved-model-name: [a, b]\nmax-model-len: 2k"],
        ["--port", "1", "t", "--config", "tensor-parallel-size: 2"],
        *(["t", "--config", text] for text in ("", "- a", "a: [", "port:", "port: true", "tp: 2", "prot: 1")),
        *(["t", *words] for words in (["-O3"], ["-O", "2"], ["-O=1"], ["-tp=2"], ["-tp2"], ["--"], ["-cc.mode", "0"])),
    ],
    "sglang": [
        *[["--model-path", "t", "--speculative-draft-model-path", "d"]] * 8,
        ["--model=t", "--speculative-draft-model", "d", "--speculative-algo", "EAGLE3", "--tp", "2"],
        ["--model", "t", "--speculative-draft", "d"],
        ["t"],
        ["--tp", "2", "--config", "model-path: t\ntp-size: 4\ntrust-remote-code: true\nspeculative-draft-model: d"],
        *(
            ["--model-path", "t", "--config", text]
            for text in (
                *("", "- a", "a: [", "port:", "port: true", "tp: 2", "tp_size: 2", "trust-remote-code: false"),
                *("lora-paths: [a, b]", "served-model-name: true", "preferred-sampling-params: {top_k: 1}"),
            )
        ),
    ],
}
_EXTRAS = {
    "vllm": ["--max-model-len", "-tp", "--tensor-parallel-size", "--trust-remote-code", "--no-trust-remote-code"],
    "sglang": ["--context-length", "--tp", "--tp-size", "--tensor-parallel-size", "--trust-remote-code"],
}
_VALUES = ["2", "2", "2", "4k", "4K", "1.5k", "1Ki", "0.5", "two", "", " ", "None", "-1", "-x"]


def _words(chooser: random.Random, name: str, flag) -> list[str]:
    """One flag with its values. About a third are written wrongly, or in an unusual way."""
    good = [*flag.choices] or ["2"] if flag else ["2"]
    number = (flag.values if isinstance(flag.values, int) else chooser.randint(0, 2)) if flag else 1
    values = [chooser.choice(good if chooser.random() < 0.75 else _VALUES) for _ in range(number)]
    changes = [
        [name[: chooser.randint(min(4, len(name)), len(name))], *values],
        [name[:2] + name[2:].replace("-", "_"), *values],
        [f"{name}={''.join(values[:1])}"],
        [name[:-2] + name[-1], *values],
        [name.replace("--", "\u2014"), *values],
        [name.replace("--", "--no-"), *values],
        [name, *values, "true"],
        [name[1:], *values],
        [name],
    ]
    return chooser.choice(changes) if chooser.random() < 0.3 else [name, *values]


def lines_for(engine: str, releases: list[str]) -> list[list[str]]:
    chooser, lines = random.Random(0), []
    for index in range(_LINES):
        flags = load_parser(engine, chooser.choice(releases)).flags
        # The values of other flags are not checked. Nor is what a JSON value holds.
        names = sorted(name for name, flag in flags.items() if flag.kind or flag.choices or not flag.values)
        names = [name for name in names if flags[name].kind != "json" and flags[name].setting != "help"]
        words = list(_STARTS[engine][index % len(_STARTS[engine])])
        for _ in range(index >= len(_STARTS[engine]) and chooser.randint(1, 2)):
            name = chooser.choice(chooser.choice([names, _EXTRAS[engine]]))
            words += _words(chooser, name, flags.get(name))
        lines.append(words)
    return lines


def write(engine: str) -> None:
    known = parsed_releases(engine)
    releases = [*known[:-1:7], known[-1]]
    lines = lines_for(engine, releases)
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(lines, file)
        file.flush()
        answers = [ask_parser(engine, release, Path(file.name)) for release in releases]
    rows = []
    for words, *found in zip(lines, *answers, strict=True):
        values = [answer and list(answer.values()) for answer in found]
        # A 0 stands for the answer before it.
        rows.append([words, *(0 if index and item == values[index - 1] else item for index, item in enumerate(values))])
    text = ",\n".join(json.dumps(row) for row in [["arguments", *releases], *rows])
    (ROOT / "tests/data/parser_answers" / f"{engine}.json").write_text(f"[\n{text}\n]\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or _STARTS:
        write(name)
