"""Compare our argument parser with the stored results of the engines' own parsers."""

import json

import pytest

from eagle3_spec.engines.commandline import ServerInvocation
from eagle3_spec.engines.commandline.files import Files
from eagle3_spec.engines.sglang import commandline as sglang
from eagle3_spec.engines.vllm import commandline as vllm
from eagle3_spec.facts.parsers import parsed_releases
from eagle3_spec.facts.releases import known_versions
from testkit import DATA

TABLES = {path.stem: json.loads(path.read_text()) for path in (DATA / "parser_answers").glob("*.json")}


def answers(engine, release):
    """Yield (arguments, the real parser's result). A 0 in the table means the same result as in the previous column."""
    header, *rows = TABLES[engine]
    for words, *results in rows:
        yield words, next(result for result in reversed(results[: header.index(release)]) if result != 0)


def our_answer(engine, release, words):
    """Return our result in the format of the table, or None if we reject the arguments."""
    files = Files()
    if "--config" in words:  # in the table, the word after --config is the content of the file
        index = words.index("--config") + 1
        files = files.write("a.yaml", words[index])
        words = [*words[:index], "a.yaml", *words[index + 1 :]]
    reader, program = (vllm, "vllm serve") if engine == "vllm" else (sglang, "sglang module")
    serving, flags = reader.read(ServerInvocation(program, words, {}, files), release)
    if flags.is_rejected or flags.unsupported or not serving.target:
        return None
    return [serving.target, serving.draft, flags.tp or 1, flags.context, flags.remote_code]


@pytest.mark.parametrize(("engine", "release"), [(name, version) for name in TABLES for version in TABLES[name][0][1:]])
def test_we_accept_what_the_parser_accepts_and_read_the_same_values(engine, release):
    differences = []
    for words, answer in answers(engine, release):
        if answer:
            target, draft, tp, context, remote_code = answer
            draft = draft.get("model") if isinstance(draft, dict) else draft
            answer = [target, draft, max(tp, 1), context if context and context > 0 else None, remote_code]
        if (ours := our_answer(engine, release, words)) != answer:
            differences.append((words, answer, ours))
    assert differences == []


@pytest.mark.parametrize("engine", ["sglang", "vllm", "llama.cpp"])
def test_the_flags_of_every_known_release_are_stored(engine):
    assert parsed_releases(engine) == known_versions(engine)
    assert engine == "llama.cpp" or TABLES[engine][0][-1] == known_versions(engine)[-1]
