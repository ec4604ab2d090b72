"""Compare our verdicts on the draft matrix with what the real loaders did, as recorded by `make matrix`."""

import pytest

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.facts.releases import known_versions, load_release
from testkit.drafts import validate
from testkit.engine_matrix import CLASSES, ENGINES, MATRIX, VARIANTS, drafts_for
from testkit.loader_answers import read_answers

ANSWERS = {engine: read_answers(engine) for engine in ENGINES}


@pytest.mark.parametrize("name", MATRIX)
def test_no_verdict_disagrees_with_a_loader(tmp_path, target, name):
    expected = {
        f"{engine}@{version}".removesuffix(f"@{known_versions(engine)[-1]}"): answer
        for engine, answers in ANSWERS.items()
        for version, answer in answers.get(name, {}).items()
    }
    report = validate(MATRIX[name].write(tmp_path / "draft"), target=target, engines=expected, ignore=["engines"])
    assert {key: report.engines[key].verdict for key in expected} == expected


def test_the_matrix_crosses_every_class_with_every_setting():
    with_keys = {name for name, row in EAGLE3.settings.items() if row.keys}
    assert with_keys <= {variant.split()[0] for variant in VARIANTS}
    kinds = {kind for engine in ANSWERS for kind in load_release(engine).draft_classes.values()}
    assert kinds <= {*CLASSES}


@pytest.mark.parametrize(
    ("engine", "version"), [(name, version) for name in ANSWERS for version in known_versions(name)]
)
def test_a_release_counts_as_run_only_if_it_answered_the_whole_matrix(engine, version):
    release = load_release(engine, version)
    is_answered = all(version in ANSWERS[engine].get(name, {}) for name in drafts_for(engine, release))
    assert (release.evidence == "run") == is_answered
