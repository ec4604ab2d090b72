"""The messages about changes in a new release that need a review."""

import json

from derive.review import dropped_classes


def test_each_class_that_stops_capturing_is_reported_with_the_cause(tmp_path):
    releases = {
        "1": (["Kept", "Refused", "Lost", "Removed", "Later"], ["Never"], ["Unclear"]),
        "2": (["Kept", "Later", "New"], ["Never", "Refused"], ["Lost", "Unclear"]),
        "10": (["Kept", "New"], ["Never", "Refused", "Later"], ["Lost"]),
    }
    folder = tmp_path / "vllm"
    folder.mkdir()
    for version, (capturing, refused, undetermined) in releases.items():
        facts = {"targets": [{"classes": capturing}], "refused": refused, "undetermined": undetermined}
        (folder / f"{version}.json").write_text(json.dumps(facts))
    assert [*dropped_classes(folder, "1", "2"), *dropped_classes(folder, "2", "10")] == [
        "Refused captures states in vllm 1, but not in 2.",
        "Lost captures states in vllm 1, but could not be analysed in 2, which still has it.",
        "vllm 2 no longer registers Removed.",
        "Later captures states in vllm 2, but not in 10.",
    ]
