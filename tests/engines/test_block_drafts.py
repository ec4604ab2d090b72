"""Our verdicts on DFlash and DSpark drafts agree with the answers that `make conformance` got from the real engines."""

import json

import pytest

from testkit.block_cases import ANSWERS, BLOCK_CASES
from testkit.block_commands import BLOCK_COMMANDS, command_with
from testkit.block_drafts import BlockDraft
from testkit.drafts import validate

ENGINES = ("sglang", "vllm")


def answers(engine, kind):
    return json.loads((ANSWERS / f"{engine}-{kind}.json").read_text())


def disagreements(ours, theirs):
    """Return the cases in which both sides have a verdict, and the two verdicts differ."""
    assert ours.keys() == theirs.keys(), "run `make conformance ONLY='blocks block-commands'`"
    pairs = {name: (ours[name], theirs[name]) for name in ours}
    decided = {name: pair for name, pair in pairs.items() if "unknown" not in pair}
    assert len(decided) > 0.8 * len(pairs)
    return {name: pair for name, pair in decided.items() if pair[0] != pair[1]}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory, target):
    folders = {name: case.published.save(tmp_path_factory.mktemp("draft")) for name, case in BLOCK_CASES.items()}
    return {name: validate(folder, target=target).engines for name, folder in folders.items()}


def test_each_draft_gets_the_engines_verdicts(verdicts):
    for engine in ENGINES:
        ours = {name: by_engine[engine].verdict for name, by_engine in verdicts.items()}
        assert disagreements(ours, answers(engine, "blocks")) == {}, engine


@pytest.mark.parametrize("engine", ENGINES)
def test_each_command_gets_the_engines_verdict(tmp_path_factory, target, engine):
    ours = {}
    for name, (its_engine, draft, settings) in BLOCK_COMMANDS.items():
        if its_engine == engine:
            command = command_with(engine, settings, draft.save(tmp_path_factory.mktemp("draft")), target)
            ours[name] = validate(None, command=command).engines[engine].verdict
    assert disagreements(ours, answers(engine, "block-commands")) == {}


@pytest.mark.parametrize("engine", ["llama.cpp", "tensorrt-llm", "sglang@0.5.4", "vllm@0.35.0"])
def test_an_engine_that_was_not_run_with_block_drafts_is_unknown(tmp_path, target, engine):
    report = validate(BlockDraft.of("specforge-dflash").save(tmp_path), target=target, engines=[engine])
    assert report.engines[engine].verdict == "unknown"
    assert not report.ok
