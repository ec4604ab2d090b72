"""How `diff` reports a setting or taps that were lost or changed."""

import pytest

from testkit.drafts import found, only
from tests.commands.diff.test_compare import compare

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("before", "after", "rule"),
    [
        (lambda draft: draft.set(rope_scaling=LLAMA3), lambda draft: draft, "diff-rope-lost"),
        (lambda draft: draft, lambda draft: draft.unset("rope_theta"), "diff-rope-lost"),
        (lambda draft: draft, lambda draft: draft.set(rope_theta=1e4), "diff-rope-lost"),
        (lambda draft: draft, lambda draft: draft.unset("rms_norm_eps"), "diff-setting-lost"),
        (
            lambda draft: draft.ids([1, 5, 8], [2, 6, 9]),
            lambda draft: draft.ids([1, 5, 8], [1, 5, 8]),
            "diff-taps-changed",
        ),
        (lambda draft: draft.set(norm_output=True), lambda draft: draft, "diff-setting-lost"),
        (lambda draft: draft.ids([3, 4, 5]), lambda draft: draft.ids(), "diff-taps-lost"),
        (lambda draft: draft, lambda draft: draft.ids(top=[1, 5, 8]), "diff-taps-changed"),
    ],
)
def test_a_lost_setting_is_an_error_in_a_conversion_and_a_warning_after_training(draft, later, before, after, rule):
    assert found(compare(before(draft), after(later).as_bin()), "error") == [rule]
    result = compare(draft, later.trained())
    assert (found(result), only(result).severity) == ([rule], "warning")


@pytest.mark.parametrize(("a", "b"), [({"nested": [1, 5, 8]}, {}), ({"nested": [3, 5, 8]}, {"top": [4, 6, 9]})])
def test_taps_that_depend_on_the_target_are_a_note(draft, later, a, b):
    assert found(compare(draft.ids(**a), later.ids(**b)), "note") == ["diff-taps-undecided"]


@pytest.mark.parametrize(("kept", "engine"), [({"nested": [3, 7, 10]}, "vLLM"), ({"top": [4, 8, 11]}, "SGLang")])
def test_losing_the_ids_that_one_engine_reads_is_reported(draft, later, kept, engine):
    finding = only(compare(draft.ids([3, 7, 10], [4, 8, 11]), later.ids(**kept)))
    assert (finding.rule, engine in finding.message) == ("diff-taps-lost", True)


def test_a_window_that_moves_to_another_layer_is_a_change(draft, later):
    kinds = ["sliding_attention", "full_attention"]
    draft.second_layer().set(sliding_window=64, layer_types=kinds)
    (change,) = compare(draft, later.second_layer().set(sliding_window=64, layer_types=kinds[::-1])).config
    assert (change.pointer, change.a, change.b) == ("/layer_types", kinds, kinds[::-1])
