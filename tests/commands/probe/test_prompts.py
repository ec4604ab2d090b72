"""Test how files of prompts are read, and which files are rejected."""

import json

import pytest

from eagle3_spec import UsageError
from eagle3_spec.commands.probe.prompts import Question, read_prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_json_lines_and_a_json_list_give_the_same_prompts(tmp_path, encoding):
    chat = [{"role": "user", "content": "Ça va?"}]
    lines = [{"prompt": "Ça va?"}, {"messages": [*chat, {"role": "assistant", "content": "Oui"}]}]
    (tmp_path / "a.txt").write_bytes("Ça va?\r\n\r\nÇa va? \r\n".encode(encoding))
    (tmp_path / "b").write_bytes("\n".join(map(json.dumps, lines)).encode(encoding))
    (tmp_path / "c.json").write_bytes(json.dumps([lines[1], "Ça va?"], indent=2).encode(encoding))
    assert (
        read_prompts(tmp_path / "c.json", 9)
        == read_prompts(tmp_path / "a.txt", 9)
        == read_prompts(tmp_path / "b", 9)
        == [Question(chat)] * 2
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{", "not valid JSON"),
        ('{"text": "a"}', "no prompt"),
        ('{"token_ids": [1, 9], "prompt_length": 1}', "0 to 8"),
        ('{"token_ids": [1, 2]}', "prompt_length"),
    ],
)
def test_the_error_for_an_invalid_prompt_names_the_line(tmp_path, line, words):
    (tmp_path / "p.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}')
    with pytest.raises(UsageError, match=f"line 3: .*{words}"):
        read_prompts(tmp_path / "p.jsonl", 9)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.csv", "Why?\nHow?\n", "CSV"),
        ("p.txt", "id,Prompt,category\r\n1,Why?,qa\r\n", "CSV"),
        ("p.txt", "prompt\tanswer\nWhy?\tBecause\n", "TSV"),
        ("p.YML", "- Why?\n", "YAML"),
        ("p", "prompts:\n  - Why?\n", "YAML"),
        ("p.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("p.jsonl", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("p.txt", "<!DOCTYPE html>\n<title>Log in</title>\n", "HTML"),
        ("p.txt", '{\n  "prompt": "Why?"\n}\n', "not valid JSON"),
    ],
)
def test_another_format_is_not_read_as_plain_text(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=words):
        read_prompts(tmp_path / name, 9)


@pytest.mark.parametrize("line", ["Question: why, and how?", "text", "- Why?", "Hello, text me", "{x} is a set. Why?"])
def test_a_prompt_that_resembles_another_format_is_read(tmp_path, line):
    (tmp_path / "p.txt").write_text(f"{line}\nHow?\n")
    assert [prompt.messages[0]["content"] for prompt in read_prompts(tmp_path / "p.txt", 9)] == [line, "How?"]


@pytest.mark.parametrize(
    ("text", "encoding", "words"),
    [
        ("Ça va?", "utf-16", "is not UTF-8 text"),
        ("Ça va?", "cp1252", "is not UTF-8 text"),
        ("Why?", "utf-16-le", "probably UTF-16"),
        ("Why?", "utf-16-be", "probably UTF-16"),
    ],
)
def test_a_file_that_is_not_utf8_is_rejected(tmp_path, text, encoding, words):
    (tmp_path / "p.txt").write_text(f"{text}\n", encoding)
    with pytest.raises(UsageError, match=f"{words}.*Save the file as UTF-8"):
        read_prompts(tmp_path / "p.txt", 9)
