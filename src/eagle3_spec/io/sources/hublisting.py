"""The files of a Hub repository, from an answer that a mirror or a proxy may have got wrong."""

import re

from huggingface_hub import HfApi

from eagle3_spec.io.sources.hubcalls import BadAnswer, timeout
from eagle3_spec.io.sources.hubname import HubName

_COMMIT, _SHA256 = re.compile("[0-9a-f]{40}"), re.compile("[0-9a-f]{64}")
_ESCAPING = re.compile(r"\\|\x00|^/|(^|/)\.\.(/|$)")
_NO_LISTING = "its answer is not a repository listing. Check HF_ENDPOINT and any proxy"


def list_files(name: HubName) -> tuple[str, dict[str, int | None], dict[str, str]]:
    """The commit, each file's size if it is listed, and the SHA-256 of each file in large file storage."""
    try:
        info = HfApi().model_info(name.repo, revision=name.revision, files_metadata=True, timeout=timeout())
        files = [file for file in info.siblings or () if not _ESCAPING.search(file.rfilename)]
        checksums = {file.rfilename: file.lfs.sha256 for file in files if file.lfs}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BadAnswer(_NO_LISTING) from None
    if not files or not all(file.size is None or (type(file.size) is int and file.size >= 0) for file in files):
        raise BadAnswer(_NO_LISTING)
    if not isinstance(info.sha, str) or not _COMMIT.fullmatch(info.sha):
        raise BadAnswer("its answer names no commit. Check HF_ENDPOINT")
    # The Hub hides the checksums of a gated repository behind asterisks.
    checksums = {file: value for file, value in checksums.items() if _SHA256.fullmatch(str(value))}
    return info.sha, {file.rfilename: file.size for file in files}, checksums
