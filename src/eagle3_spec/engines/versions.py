"""Place any version among an engine's known releases."""

from importlib import metadata

from packaging.version import InvalidVersion, Version

from eagle3_spec.errors import UsageError
from eagle3_spec.wording import clip


def plain_version(engine: str, given: str, known: list[str]) -> str:
    """Without a build's suffix such as +cu129, and spelled as the known release is if it is one."""
    try:
        ordered = {Version(version): version for version in known}
    except InvalidVersion:
        raise UsageError(f"Only the commit {known[-1]} of {engine} is known. Give {engine} alone.") from None
    try:
        version = Version(Version(metadata.version(engine) if given == "installed" else given).public)
    except metadata.PackageNotFoundError:
        raise UsageError(
            f"{engine} is not installed beside eagle3-spec. Give its version, as in {engine}@{known[-1]}."
        ) from None
    except ValueError:
        examples = f"{engine}@{known[-1]} or {engine}@installed"
        raise UsageError(f"{clip(repr(given))} is not a version of {engine}. Write, for example, {examples}.") from None
    return ordered.get(version, str(version))


def neighbours(version: str, known: list[str]) -> tuple[str | None, str | None]:
    """The known releases just before and just after it."""
    earlier = [other for other in known if Version(other) < Version(version)]
    return earlier[-1] if earlier else None, next(iter(known[len(earlier) :]), None)
