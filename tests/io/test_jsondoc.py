"""Reading config.json: encodings, syntax errors and line numbers."""

import json

import pytest
import torch

from eagle3_spec import InvalidCheckpointError, fix_checkpoint
from testkit.drafts import Q, found, only, validate

CONFIG = "config.json"


@pytest.mark.parametrize(
    "edit",
    [
        lambda raw: raw.replace(b"\n", b"\r\n"),
        lambda raw: raw.replace(b"  ", b"\t"),
        lambda raw: json.dumps(json.loads(raw), sort_keys=True).encode(),
        lambda raw: raw.replace(b"{", '{"note": "é, // no comment ,]",'.encode(), 1),
    ],
)
def test_json_formatting_does_not_change_the_report(draft, edit):
    assert draft.validate() == draft.rewrite(CONFIG, edit).validate()


@pytest.mark.parametrize(
    ("edit", "words", "line"),
    [
        (lambda raw: b"\xef\xbb\xbf" + raw, "byte-order mark", 1),
        (lambda raw: raw.decode().encode("utf-16"), "UTF-16", 1),
        (lambda raw: raw.decode().encode("utf-16-be"), "UTF-16", 1),
        (lambda raw: raw.replace(b'"llama",', b'"llama", "by": "Ren\xe9",'), "not UTF-8", 5),
        (lambda raw: raw.replace(b'"llama",', b'"llama", // "why"'), "comment", 5),
        (lambda raw: raw.replace(b'"llama",', b'"llama", /* a */').replace(b"\n", b"\r\n"), "comment", 5),
        (lambda raw: raw.replace(b'Eagle3"', b'Eagle3",'), "trailing comma", 3),
    ],
)
def test_a_syntax_error_is_reported_and_the_other_rules_still_run(draft, edit, words, line):
    syntax, other = draft.set(head_dim=8).rewrite(CONFIG, edit).validate().findings
    assert (syntax.rule, syntax.severity, syntax.line) == ("config-syntax", "error", line)
    assert words in syntax.message
    assert (other.rule, other.line) == ("weights-imply", 11)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda raw: raw[:200], "ends too early"),
        (lambda raw: raw.replace(b"false", b"False"), "line 17"),
        (lambda _: b"[]", "a list"),
    ],
)
def test_an_unreadable_config_still_lets_the_values_be_checked(draft, edit, words):
    report = draft.poke(Q, (0, 0), torch.nan).rewrite(CONFIG, edit).validate()
    assert found(report) == ["config-syntax", "non-finite"]
    assert words in report.findings[0].message


def test_a_duplicate_key_is_reported_at_its_last_occurrence(draft):
    finding = only(
        draft.rewrite(CONFIG, lambda raw: raw.replace(b'g": {', b'g": {"a/b": 1,\n\n"a\\u002fb": 2,')).validate()
    )
    assert (finding.pointer, finding.line) == ("/eagle_config/a~1b", 23)


def test_fix_does_not_guess_the_encoding_of_other_bytes(draft, tmp_path):
    text = json.dumps(draft.config | {"author": "René"}, ensure_ascii=False)
    with pytest.raises(InvalidCheckpointError, match="bytes that are not UTF-8"):
        fix_checkpoint(draft.rewrite(CONFIG, lambda _: text.encode("latin-1")).save(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_fix_saves_the_config_as_utf_8(draft, tmp_path, encoding):
    text = json.dumps(draft.config | {"author": "René"}, ensure_ascii=False)
    fix_checkpoint(draft.rewrite(CONFIG, lambda _: text.encode(encoding)).save(), tmp_path / "out")
    assert found(validate(tmp_path / "out")) == []
    assert json.loads((tmp_path / "out" / CONFIG).read_text("utf-8"))["author"] == "René"
