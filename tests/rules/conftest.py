import pytest

from tests.rules.trained_drafts import HEAD, make_trained, table, target_with


@pytest.fixture
def trained(draft):
    return make_trained(draft)


@pytest.fixture
def matching_target(tmp_path):
    """The target that the `trained` draft was made for."""
    return target_with(tmp_path / "matching", {HEAD: table(0)})
