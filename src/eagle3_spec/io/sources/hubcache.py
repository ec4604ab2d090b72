"""One commit's files in the Hub's cache. Its client checks only their sizes, so their checksums are checked here."""

import hashlib
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, hf_hub_download

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.sources.hubcalls import BadAnswer, redacted_first_line
from eagle3_spec.io.sources.hubname import HubName
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.wording import printable, shell_join


def cache_folder(name: HubName) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.repo.replace('/', '--')}"


class CachedFiles(LocalSource):
    def __init__(self, name: HubName, commit: str, checksums: dict[str, str]) -> None:
        super().__init__(cache_folder(name) / "snapshots" / commit)
        self._name, self._commit, self._checksums = name, commit, checksums
        self._is_sound: dict[str, bool] = {}

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def download(self, name: str, head: bytes) -> None:
        """A damaged download is removed, since an engine would load it from the cache.

        `head` is its start as it was read before, which is all that there is to compare a config with.
        """
        if self.has(name):
            return
        try:
            hf_hub_download(self._name.repo, name, revision=self._commit)
        except RuntimeError as error:  # hf_xet has no other type for a failed request
            raise BadAnswer(f"the download of {name} failed ({redacted_first_line(error)}). Try again later") from None
        if not self._matches(name, head):
            for path in ((self.folder / name).resolve(), self.folder / name):
                path.unlink(missing_ok=True)
            against = "its SHA-256 checksum in the listing" if name in self._checksums else "an earlier read of it"
            raise BadAnswer(f"{name} arrived damaged: it does not match {against}. Check any proxy")
        self._is_sound[name] = True
        self._record_commit()

    def verify(self, name: str) -> None:
        """A file that was there before stays as it is, since its owner may have edited it."""
        if name not in self._is_sound:
            self._is_sound[name] = self._matches(name)
        if not self._is_sound[name]:
            again = shell_join(
                ["hf", "download", self._name.repo, name, "--revision", self._commit, "--force-download"]
            )
            fact = f"The cached copy of {name} is damaged or edited: its SHA-256 checksum is not the Hub's."
            raise CannotCheckError(printable(f"{fact} Replace it with `{again}`."))

    def _matches(self, name: str, head: bytes = b"") -> bool:
        file = LocalSource(self.folder)  # its own, so that a removed download is not remembered
        if name not in self._checksums:
            return file.read(name, 0, min(len(head), file.size(name))) == head
        digest = hashlib.sha256()
        for chunk in file.chunks(name, 0, file.size(name)):
            digest.update(chunk)
        return digest.hexdigest() == self._checksums[name]

    def _record_commit(self) -> None:
        """Record the commit for offline mode. The Hub's client does so only for a branch that it resolves itself."""
        if self._name.revision != self._commit:
            ref = cache_folder(self._name) / "refs" / self._name.revision
            with suppress(OSError):
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self._commit)
