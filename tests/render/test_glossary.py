"""`explain` knows the words that reports print."""

import json
import re

import pytest

from eagle3_spec.render.glossary import all_entries, look_up, normalised, terms
from eagle3_spec.render.rules import DOCUMENTED_RULES
from testkit.drafts import Draft
from tests.rules.test_rules import CASES


def test_explain_knows_each_term_and_each_rule(cli):
    for name in [*terms(), *(rule.slug for rule in DOCUMENTED_RULES)]:
        status, out, _ = cli("explain", name)
        assert (status, out.startswith(name)) == (0, True), name


def test_no_word_leads_to_two_terms():
    words = [word for name, term in terms().items() for word in {*map(normalised, (name, *term.synonyms))}]
    assert [word for word in words if words.count(word) > 1] == []


@pytest.mark.parametrize(
    ("query", "heading"),
    [
        (["accept length"], "accept length"),
        (["Acceptance", "Length"], "accept length"),
        (["overlap"], "overlap"),
        (["top-1", "agreement"], "agreement"),
        (["Taps"], "tap"),
        (["degrades"], "degrades"),
        (["dialect"], "trainer format"),
        (["d2t"], "vocabulary map"),
        (["head_dim"], "head_dim"),
        (["norm_output"], "norm_output"),
        (["passed_for"], "passed_for"),
        (["midlayer.self_attn.q_proj.weight"], "attention projections"),
        (["error[tied-head]"], "tied-head"),
        (["weights", "imply"], "weights-imply"),
        (["launch"], "launch"),
    ],
)
def test_explain_accepts_a_word_as_people_write_it(cli, query, heading):
    assert cli("explain", *query)[1].startswith(heading)


def test_a_word_that_is_also_a_family_gets_both_answers(cli):
    out = cli("explain", "target")[1]
    assert "The large model" in out
    assert "target-vocab" in out


def test_a_term_in_json(cli):
    assert json.loads(cli("explain", "Taps", "--format", "json")[1])["term"] == "tap"


def test_an_unknown_word_gets_a_suggestion(cli):
    status, _, err = cli("explain", "overlapp")
    assert (status, "Did you mean overlap?" in err) == (2, True)


def test_every_label_of_a_report_is_explained(draft, target, cli):
    out = cli("validate", draft.save(), "--target", target, "--depth=forward", "--verbose", "--ignore=rope")[1]
    labels = {re.sub(r" [\d.]+$", "", label) for label in re.findall(r"(?m)^  (\S+(?: \S+)?)  ", out)}
    assert len(labels) >= 9
    assert [label for label in labels if cli("explain", label)[0]] == []


def test_every_label_of_inspect_is_explained(draft, target, cli):
    out = cli("inspect", draft.ids().save(), "--target", target)[1]
    labels = re.findall(r"(?m)^  (\w+(?: \w+)*)  ", out)
    assert len(labels) > 20
    assert [label for label in labels if cli("explain", label)[0]] == []


def test_every_key_and_tensor_that_a_finding_names_is_explained(tmp_path, cli):
    entries = all_entries()
    names = set()
    for index, case in enumerate(CASES):
        draft = Draft(tmp_path / str(index))
        case.values[3](draft)
        report = json.loads(cli("validate", draft.save(), "--format=json")[1])
        for finding in report["findings"]:
            names |= set(re.findall(r"\b[a-z][a-z0-9]*(?:_[a-z0-9]+)+\b", finding["hint"]))
    assert len(names) > 20
    misspelt_by_a_case = {"hiden_size"}
    assert {name for name in names if look_up(name, entries) is None} == misspelt_by_a_case


def test_a_key_means_the_top_level_key_and_not_its_nested_namesake(cli):
    top_level = " ".join(cli("explain", "eagle_aux_hidden_state_layer_ids")[1].split())
    assert "vLLM's numbering" in top_level
    assert "There is also eagle_config.eagle_aux_hidden_state_layer_ids." in top_level
    assert "SGLang's numbering" in " ".join(cli("explain", "eagle_config.eagle_aux_hidden_state_layer_ids")[1].split())


def test_a_word_that_resembles_no_term_gets_no_suggestion(cli):
    assert "Did you mean" not in cli("explain", "spouse")[2]
    assert "accept length" in " ".join(cli("explain", "glossary")[1].split())
