import pytest

from testkit.drafts import Draft


@pytest.fixture
def later(tmp_path):
    """Return draft B, which starts as an exact copy of the `draft` fixture (A)."""
    return Draft(tmp_path / "later")
