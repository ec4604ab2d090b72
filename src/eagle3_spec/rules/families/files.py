"""The files: whether they are present, complete, and what their names say."""

from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Blocked
from eagle3_spec.io.containers import GGUF
from eagle3_spec.io.faults import FaultKind, FileFault
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.wording import listing

FAMILY = Family("files")


def _faults(run: Run, kind: FaultKind) -> list[FileFault]:
    faults = [fault for fault in run.draft.faults if fault.kind == kind]
    if kind == "file-placeholder" and len(faults) > 1 and len({fault.hint for fault in faults}) == 1:
        first, *others = faults  # they come from one clone or one download, so they have one cause
        return [replace(first, message=f"{first.message} The same holds for {listing(f.file for f in others)}.")]
    return faults


def _config_faults(run: Run, kind: FaultKind) -> list[FileFault]:
    if not (faults := _faults(run, kind)) and run.draft.document is None:
        raise Blocked("the config could not be read")
    return faults


def _weight_faults(run: Run, kind: FaultKind) -> list[FileFault]:
    if not (faults := _faults(run, kind)):
        run.need_every_file()
    return faults


@Rule("config-missing", FAMILY, "error", "config", effect="fails", also_in=("config",))
def config_missing(run: Run) -> list[FileFault]:
    """The folder holds a config.json.

    Why: No engine loads weights without it.
    Fix: Add the draft's config, or give the folder that has it.
    """
    return _faults(run, "config-missing")


@Rule("file-unreadable", FAMILY, "error", "config", effect="fails")
def file_unreadable(run: Run) -> list[FileFault]:
    """Each file is a regular file that can be opened.

    Why: A copy out of the Hub's cache often keeps the symbolic links and loses what they point at.
    Fix: Check the permissions, or copy again with `cp -L`.
    """
    return _faults(run, "file-unreadable")


@Rule("file-placeholder", FAMILY, "error", "config", effect="fails")
def file_placeholder(run: Run) -> list[FileFault]:
    """No file is empty, a Git LFS pointer or a web page.

    Why: A clone without LFS, or a failed download, leaves such a thing under the real file's name.
    Fix: Run `git lfs pull`, or download the file again.
    """
    return _faults(run, "file-placeholder")


@Rule("limit-exceeded", FAMILY, "error", "config", effect="unreadable")
def limit_exceeded(run: Run) -> list[FileFault]:
    """Configs, indexes, headers and pickles stay within the size limits.

    Why: A checkpoint is untrusted input, and no real draft comes near the limits.
    Fix: Check that the file is the one you meant.
    """
    return _faults(run, "limit-exceeded")


@Rule("unsafe-pickle", FAMILY, "error", "config", effect="fails")
def unsafe_pickle(run: Run) -> list[FileFault]:
    """A pickled weights file refers to nothing but tensors.

    Why: Loading a pickle runs whatever it names. This check follows the opcodes and runs nothing.
    Fix: Export only the tensors, as safetensors.
    """
    return _faults(run, "unsafe-pickle")


@Rule("config-syntax", FAMILY, "error", "config", effect="fails", fixable=True, also_in=("config",))
def config_syntax(run: Run) -> list[FileFault]:
    """The config and the shard index are JSON objects in plain UTF-8.

    Why: transformers refuses a byte-order mark, UTF-16, comments and trailing commas.
    Fix: Change the line named, and save as UTF-8 without a byte-order mark.
    """
    return _config_faults(run, "config-syntax")


@Rule("duplicate-key", FAMILY, "warning", "config", fixable=True, also_in=("config",))
def duplicate_key(run: Run) -> list[FileFault]:
    """No JSON object holds a key twice.

    Why: The last one silently wins, so an edit to the first does nothing.
    Fix: Keep one.
    """
    return _config_faults(run, "duplicate-key")


@Rule("gguf-tokenizer", FAMILY, "error", "config", effect="fails")
def gguf_tokenizer(run: Run) -> list[FileFault]:
    """A GGUF holds a whole tokenizer: its tokens without repeats, any merges, and a type and a score for each token.

    Why: llama.cpp loads the draft's copy of the target's tokenizer, and refuses the file if that copy is broken.
    Fix: Convert the draft again, with the target's tokenizer files at hand.
    """
    if run.draft.location.config_container is not GGUF:
        raise Skipped("explained", "it concerns only a GGUF")
    return _config_faults(run, "gguf-tokenizer")


@Rule("not-eagle3", FAMILY, "error", "config", also_in=("config",))
def not_eagle3(run: Run) -> Iterator[Problem]:
    """The files are an EAGLE-3 draft, and not a full model or another kind of drafter.

    Why: EAGLE-1 and 2, Medusa, DFlash and MTP drafters look alike, and fail late or silently as EAGLE-3.
    Fix: Give the EAGLE-3 draft, or serve this one with its own method.
    """
    if run.draft.document is None:
        raise Blocked("the config could not be read")
    if kind := run.draft.other_model_kind:
        container = run.draft.location.config_container
        signs = run.draft.algorithm.how_to_recognise
        if container:
            signs = f"Its {container.title} has the architecture {run.draft.algorithm.name}."
        hint = f"Give the EAGLE-3 draft instead. {signs}"
        message = f"This seems to be {kind}, not an EAGLE-3 draft."
        place = None if container else ("architectures",)
        yield Problem(message, hint, place, expected="an EAGLE-3 draft", actual=kind)


@Rule("weights-missing", FAMILY, "error", "structure", effect="fails")
def weights_missing(run: Run) -> list[FileFault]:
    """The folder holds exported weights.

    Why: A raw training checkpoint has optimiser state around the weights, which no engine unpacks.
    Fix: Export the draft with its trainer. To check a config alone, pass `--depth config`.
    """
    faults = _weight_faults(run, "weights-missing")
    if _faults(run, "config-missing") and not any(fault.file for fault in faults) and faults:
        raise Blocked("the folder holds no draft")
    return faults


@Rule("file-truncated", FAMILY, "error", "structure", effect="fails")
def file_truncated(run: Run) -> list[FileFault]:
    """Each weights file is as long as its header says.

    Why: A download or copy that was cut short leaves a file that looks fine in a listing.
    Fix: Download or export it again.
    """
    return _weight_faults(run, "file-truncated")


@Rule("file-corrupt", FAMILY, "error", "structure", effect="fails")
def file_corrupt(run: Run) -> list[FileFault]:
    """Each weights file is well formed, with no gap, overlap or duplicate name.

    Why: Loaders refuse most such files, but of two tensors with one name they silently take the last.
    Fix: Download or export it again.
    """
    return _weight_faults(run, "file-corrupt")


@Rule("shard-index", FAMILY, "error", "structure", effect="fails")
def shard_index(run: Run) -> list[FileFault]:
    """Every shard is there, and the index lists each tensor once, in the shard that holds it.

    Why: An index that disagrees with its shards is the trace of a partial upload or of two mixed saves.
    Fix: Copy every shard, or save the checkpoint again.
    """
    return _weight_faults(run, "shard-index")


@Rule("stray-weights", FAMILY, "error", "structure", effect="fails", explains="tensors")
def stray_weights(run: Run) -> list[FileFault]:
    """No other weights file lies where an engine would load it. Only one that repeats tensors is an error.

    Why: Without an index the engines load every file of a kind, and a backup can silently replace the draft.
    Fix: Move the other file out of the folder.
    """
    return _weight_faults(run, "stray-weights")
