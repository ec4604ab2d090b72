"""Generate argument lists, and store how the engines' own parsers read them. The tests compare our parser with that.

python -m conformance.parser_answers [ENGINE ...]
"""

import json
import random
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from derive.flags import ask_parser
from eagle3_spec.facts.parsers import load_parser, parsed_releases
from testkit import DATA

_LINE_COUNT = 400
_SETTINGS = '{"method": "eagle3", "model": "d", "num_speculative_tokens": 3}'
# Each generated line starts with one of these. The word after --config is the content of that file, not its name.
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
# The flags that we read ourselves. They are added to a line more often than other flags.
_COMMON_FLAGS = {
    "vllm": ["--max-model-len", "-tp", "--tensor-parallel-size", "--trust-remote-code", "--no-trust-remote-code"],
    "sglang": ["--context-length", "--tp", "--tp-size", "--tensor-parallel-size", "--trust-remote-code"],
}
_VALUES = ["2", "2", "2", "4k", "4K", "1.5k", "1Ki", "0.5", "two", "", " ", "None", "-1", "-x"]


def _flag_words(rng: random.Random, name: str, flag) -> list[str]:
    """Return a flag with its values. About a third are written wrongly, or in an unusual way."""
    if flag is None:  # this release does not have the flag
        count = 1
    elif isinstance(flag.nargs, int):
        count = flag.nargs
    else:
        count = rng.randint(0, 2)
    valid_values = list(flag.choices) if flag and flag.choices else ["2"]
    values = [rng.choice(valid_values if rng.random() < 0.75 else _VALUES) for _ in range(count)]
    variants = [
        [name[: rng.randint(min(4, len(name)), len(name))], *values],
        [name[:2] + name[2:].replace("-", "_"), *values],
        [f"{name}={''.join(values[:1])}"],
        [name[:-2] + name[-1], *values],
        [name.replace("--", "\u2014"), *values],
        [name.replace("--", "--no-"), *values],
        [name, *values, "true"],
        [name[1:], *values],
        [name],
    ]
    return rng.choice(variants) if rng.random() < 0.3 else [name, *values]


def generate_lines(engine: str, releases: list[str]) -> list[list[str]]:
    """Return the same argument lists on every call: first each start alone, and then with one or two more flags."""
    rng = random.Random(0)
    starts = _STARTS[engine]
    lines = []
    for index in range(_LINE_COUNT):
        flags = load_parser(engine, rng.choice(releases)).flags
        names = sorted(name for name, flag in flags.items() if _is_checked(flag))
        words = list(starts[index % len(starts)])
        added_flags = 0 if index < len(starts) else rng.randint(1, 2)
        for _ in range(added_flags):
            name = rng.choice(rng.choice([names, _COMMON_FLAGS[engine]]))
            words += _flag_words(rng, name, flags.get(name))
        lines.append(words)
    return lines


def _is_checked(flag) -> bool:
    """Return whether our parser fully checks this flag's values. It does not check free text or the content of JSON."""
    if flag.kind == "json" or flag.setting == "help":
        return False
    return bool(flag.kind or flag.choices or not flag.nargs)


def write_answers(engine: str) -> None:
    """Ask every seventh release and the newest one, and write a table with a row for each line."""
    known = parsed_releases(engine)
    releases = [*known[:-1:7], known[-1]]
    lines = generate_lines(engine, releases)
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(lines, file)
        file.flush()
        answers_by_release = [ask_parser(engine, release, Path(file.name)) for release in releases]
    rows = [["arguments", *releases]]
    for words, *answers in zip(lines, *answers_by_release, strict=True):
        values = [answer and list(answer.values()) for answer in answers]
        # To keep the file small, 0 means that a release gave the same answer as the release before it.
        later = [0 if value == previous else value for previous, value in pairwise(values)]
        rows.append([words, values[0], *later])
    text = ",\n".join(json.dumps(row) for row in rows)
    (DATA / "parser_answers" / f"{engine}.json").write_text(f"[\n{text}\n]\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or _STARTS:
        write_answers(name)
