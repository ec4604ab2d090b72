import pytest

from testkit.drafts import validate


@pytest.fixture
def check(draft, target):
    """Return a function that validates a command, after replacing DRAFT and TARGET in it with real paths."""

    def run(line, target=target, **options):
        command = line.replace("DRAFT", str(draft.save())).replace("TARGET", str(target))
        return validate(None, command=command, **options)

    return run
