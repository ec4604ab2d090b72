"""The files of a Hub repository, from an answer that a mirror or a proxy may have got wrong.

`HfApi.model_info` asks the same, but checks no type in the answer, and takes longer to import than the request does.
"""

import re
from urllib.parse import quote

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from eagle3_spec.io.sources.hubcalls import BadAnswer, timeout
from eagle3_spec.io.sources.hubname import HubName

_SHA256 = re.compile("[0-9a-f]{64}")
_ESCAPING = re.compile(r"\\|\x00|^/|(^|/)\.\.(/|$)")


class _LargeFile(BaseModel):
    sha256: str | None = None


class _File(BaseModel):
    rfilename: str
    size: NonNegativeInt | None = None
    lfs: _LargeFile | None = None


class _Listing(BaseModel):
    sha: str = Field(pattern="^[0-9a-f]{40}$")
    siblings: list[_File]


def list_files(name: HubName) -> tuple[str, dict[str, int | None], dict[str, str]]:
    """The commit, each file's size if it is listed, and the SHA-256 of each file in large file storage."""
    url = f"{constants.ENDPOINT}/api/models/{name.repo}/revision/{quote(name.revision, safe='')}"
    response = get_session().get(url, params={"blobs": True}, headers=build_hf_headers(), timeout=timeout())
    hf_raise_for_status(response)
    try:
        listing = _Listing.model_validate_json(response.content, strict=True)
    except ValidationError:
        raise BadAnswer("its answer is not a repository listing. Check HF_ENDPOINT and any proxy") from None
    files = [file for file in listing.siblings if not _ESCAPING.search(file.rfilename)]
    stated = {file.rfilename: file.lfs.sha256 or "" for file in files if file.lfs}
    # A listing may hide the checksums, as behind asterisks.
    checksums = {file: value for file, value in stated.items() if _SHA256.fullmatch(value)}
    return listing.sha, {file.rfilename: file.size for file in files}, checksums
