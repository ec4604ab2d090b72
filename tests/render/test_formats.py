"""Each format, read by a real consumer."""

import json
import re

import pytest
import torch
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt
from sarif.loader import load_sarif_file

from eagle3_spec.cli.output import FORMATS
from testkit.drafts import Draft, Q

HOSTILE = [
    "\x1b[2J\x1b]0;title\x07\x9b31m",
    "[bold red]x[/] <img src=x> **b** `c` [a](http://x.test) | # ~~d~~ @user",
    "::error::x ##[error]y %0A",
    "a\n::error::b\r\u2028",
    "]]></failure>&amp;\x00\ufffe",
]


@pytest.fixture
def written(tmp_path, cli, monkeypatch):
    """The report on a draft with an error on line 11, an error in the weights and a warning."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    Draft(tmp_path / "my draft,1").set(head_dim=8, tie_word_embeddings=True).poke(Q, (0, 0), torch.nan).save()

    def write(form):
        assert cli("validate", "my draft,1", "--format", form, "--output", f"report.{form}")[0] == 1
        return tmp_path / f"report.{form}"

    return write


def test_sarif(written):
    records = load_sarif_file(str(written("sarif"))).get_records()
    assert [(item["Code"], item["Severity"], item["Location"], item["Line"]) for item in records] == [
        ("weights-imply", "error", "my%20draft%2C1/config.json", 11),
        ("non-finite", "error", "my%20draft%2C1/config.json", 1),
        ("tied-head", "warning", "my%20draft%2C1/config.json", 17),
    ]


def test_junit(written):
    (suite,) = JUnitXml.fromfile(str(written("junit")))
    results = {case.name: [type(result) for result in case.result] for case in suite}
    assert (suite.name, suite.failures, suite.errors, suite.tests) == ("my draft,1", 2, 0, len(results))
    assert [results[name] for name in ("non-finite", "forward-pass", "aux-ids", "tied-head")] == [
        [Failure],
        [Skipped],
        [],
        [],
    ]


def test_github_annotates_the_right_line_and_writes_a_summary(written, tmp_path):
    lines = written("github").read_text().splitlines()
    assert lines[0].startswith("::error file=my draft%2C1/config.json,line=11,title=weights-imply::head_dim is 8")
    assert lines[2].startswith("::warning file=my draft%2C1/config.json,line=17,")
    assert (tmp_path / "summary.md").read_text().strip() == written("markdown").read_text().strip()


def test_an_incomplete_run_looks_passed_in_no_format(draft, cli):
    results = {form: cli("validate", draft.put("mask_hidden", 1).save(), "--format", form) for form in FORMATS}
    assert {status for status, _, _ in results.values()} == {3}
    assert json.loads(results["sarif"][1])["runs"][0]["invocations"][0]["executionSuccessful"] is False
    (suite,) = JUnitXml.fromstring(results["junit"][1].encode())
    assert [type(result) for result in list(suite)[-1].result] == [Error]
    assert results["github"][1].startswith("::error title=Not checked::")
    assert "INCOMPLETE" in results["markdown"][1]


def assert_inert(text, commands=0):
    assert all(line.isprintable() for line in text.split("\n"))
    assert "##[" not in text
    assert len(re.findall(r"(?m)^\s*::", text)) == commands


def inline_tokens(markdown):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    assert not [block for block in blocks if block.type == "html_block"]
    return [token for block in blocks for token in block.children or ()]


@pytest.mark.parametrize("name", HOSTILE, ids=ascii)
@pytest.mark.parametrize(("fail_on", "expected"), [("error", 0), ("warning", 1)])
def test_a_hostile_name_stays_text_in_every_format(draft, cli, monkeypatch, name, fail_on, expected):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    draft.put(name, torch.tensor(3)).save()
    outputs = {}
    for form in FORMATS:
        status, outputs[form], _ = cli("validate", draft.folder, "--format", form, "--fail-on", fail_on)
        assert status == expected
        assert_inert(outputs[form], len(json.loads(outputs["json"])["findings"]) if form == "github" else 0)
    assert json.loads(outputs["json"])["findings"][0]["tensors"] == [name]
    assert "](" not in json.loads(outputs["sarif"])["runs"][0]["results"][0]["message"]["text"]
    assert JUnitXml.fromstring(outputs["junit"].encode()).failures == expected
    tokens = inline_tokens(outputs["markdown"])
    assert {token.type for token in tokens} <= {"text", "code_inline", "strong_open", "strong_close"}
    if name.isprintable() and "##[" not in name:
        assert any(name in token.content.replace("\u2060", "") for token in tokens)


@pytest.mark.parametrize("name", HOSTILE, ids=ascii)
@pytest.mark.parametrize("form", FORMATS)
def test_the_hostile_name_of_an_unknown_weight_stays_text(draft, cli, monkeypatch, name, form):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    status, out, err = cli("validate", draft.put(name, 3).save(), "--format", form)
    assert status == 3
    assert_inert(out + err, int(form == "github"))


@pytest.mark.parametrize("name", HOSTILE, ids=ascii)
@pytest.mark.parametrize("form", ["text", "json", "markdown"])
def test_a_hostile_name_stays_text_in_inspect(draft, cli, name, form):
    file = name.replace("/", "").replace("\0", "")
    draft.speculators(architectures=[f"Eagle3{name}"]).then(lambda folder: (folder / file).touch())
    status, out, _ = cli("inspect", draft.save(), "--format", form)
    assert status == 0
    assert_inert(out)
    assert form != "markdown" or {token.type for token in inline_tokens(out)} == {"text"}
