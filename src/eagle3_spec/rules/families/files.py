"""Rules about the draft's files: whether they are present, complete and readable.

The file readers find most of these problems while they open the draft. The rules here report and document them.
"""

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
    return [fault for fault in run.draft.faults if fault.kind == kind]


def _config_faults(run: Run, kind: FaultKind) -> list[FileFault]:
    """Return the faults of this kind. If there are none, the rule passes only if the config could be read."""
    if not (faults := _faults(run, kind)) and run.draft.document is None:
        raise Blocked("the config could not be read")
    return faults


def _weight_faults(run: Run, kind: FaultKind) -> list[FileFault]:
    """Return the faults of this kind. If there are none, the rule passes only if every weights file was read."""
    if not (faults := _faults(run, kind)):
        run.require_all_files()
    return faults


@Rule("config-missing", FAMILY, "error", "config", effect="fails", also_in=("config",))
def config_missing(run: Run) -> list[FileFault]:
    """Checks that the folder contains a config.json.

    Why: No engine can load the weights without a config.
    Fix: Add the draft's config.json, or give the folder that contains it.
    """
    return _faults(run, "config-missing")


@Rule("file-unreadable", FAMILY, "error", "config", effect="fails")
def file_unreadable(run: Run) -> list[FileFault]:
    """Checks that each file is a regular file that can be opened.

    Why: Copying a folder out of the Hugging Face cache often copies the symbolic links without the files behind them.
    Fix: Check the file's permissions, or copy the folder again with `cp -L`.
    """
    return _faults(run, "file-unreadable")


@Rule("file-placeholder", FAMILY, "error", "config", effect="fails")
def file_placeholder(run: Run) -> list[FileFault]:
    """Checks that no file is empty, a Git LFS pointer or a web page.

    Why: A clone without Git LFS, or a failed download, leaves such a placeholder under the real file's name.
    Fix: Run `git lfs pull`, or download the file again.
    """
    faults = _faults(run, "file-placeholder")
    if len(faults) > 1 and len({fault.hint for fault in faults}) == 1:
        # These files come from one bad clone or download, so report them together.
        first, *others = faults
        other_files = listing(fault.file for fault in others)
        return [replace(first, message=f"{first.message} The same is true of {other_files}.")]
    return faults


@Rule("limit-exceeded", FAMILY, "error", "config", effect="unreadable")
def limit_exceeded(run: Run) -> list[FileFault]:
    """Checks that configs, indexes, headers and pickles stay within the size limits.

    Why: The limits protect against malicious files. No real draft comes close to them.
    Fix: Check that you gave the right file.
    """
    return _faults(run, "limit-exceeded")


@Rule("unsafe-pickle", FAMILY, "error", "config", effect="fails")
def unsafe_pickle(run: Run) -> list[FileFault]:
    """Checks that a pickled weights file contains only tensors.

    The check reads the pickle's opcodes, and does not run any of its code.

    Why: Loading a pickle runs any function that the pickle names.
    Fix: Export only the tensors, in the safetensors format.
    """
    return _faults(run, "unsafe-pickle")


@Rule("config-syntax", FAMILY, "error", "config", effect="fails", fixable=True, also_in=("config",))
def config_syntax(run: Run) -> list[FileFault]:
    """Checks that the config and the shard index are valid JSON objects in UTF-8.

    Why: transformers rejects a byte-order mark, UTF-16, comments and trailing commas.
    Fix: Correct the line that the finding names, and save the file as UTF-8 without a byte-order mark.
    """
    return _config_faults(run, "config-syntax")


@Rule("duplicate-key", FAMILY, "warning", "config", fixable=True, also_in=("config",))
def duplicate_key(run: Run) -> list[FileFault]:
    """Checks that no JSON object has the same key twice.

    Why: JSON parsers silently use the last value, so editing the first has no effect.
    Fix: Remove one of the two keys.
    """
    return _config_faults(run, "duplicate-key")


@Rule("gguf-tokenizer", FAMILY, "error", "config", effect="fails")
def gguf_tokenizer(run: Run) -> list[FileFault]:
    """Checks that a GGUF contains a complete tokenizer.

    That means a list of tokens without duplicates, any merges that it needs, and a type and a score for each token.

    Why: llama.cpp loads the draft's copy of the target's tokenizer, and rejects the file if that copy is broken.
    Fix: Convert the draft again, and give the converter the target's tokenizer files.
    """
    if run.draft.location.config_container is not GGUF:
        raise Skipped("explained", "applies only to a GGUF")
    return _config_faults(run, "gguf-tokenizer")


@Rule("not-eagle3", FAMILY, "error", "config", also_in=("config",))
def not_eagle3(run: Run) -> Iterator[Problem]:
    """Checks that the files are an EAGLE-3, DFlash or DSpark draft, and not some other model.

    Why: EAGLE-1, EAGLE-2, Medusa and MTP drafts look similar. Served as EAGLE-3, they crash late or silently
    run incorrectly.
    Fix: Give the path of the draft, or serve this model with its own speculative method.
    """
    if run.draft.document is None:
        raise Blocked("the config could not be read")
    if model_kind := run.draft.other_model_kind:
        if container := run.draft.location.config_container:
            how_to_recognise = f"Its {container.title} has the architecture {run.draft.algorithm.name}."
        else:
            how_to_recognise = run.draft.algorithm.how_to_recognise
        message = f"This seems to be {model_kind}, not an EAGLE-3, DFlash or DSpark draft."
        hint = f"Give the path of the draft instead. {how_to_recognise}"
        path = None if container else ("architectures",)
        yield Problem(message, hint, path, expected="an EAGLE-3, DFlash or DSpark draft", actual=model_kind)


@Rule("weights-missing", FAMILY, "error", "structure", effect="fails")
def weights_missing(run: Run) -> list[FileFault]:
    """Checks that the folder contains exported weights, or a SpecForge training state.

    Why: No engine can load a raw training checkpoint, and eagle3-spec can read only SpecForge's.
    Fix: Export the draft with its trainer. To check only the config, add `--depth config`.
    """
    faults = _weight_faults(run, "weights-missing")
    has_no_weights_file = faults and not any(fault.file for fault in faults)
    if has_no_weights_file and _faults(run, "config-missing"):  # config-missing alone reports such a folder
        raise Blocked("the folder contains no draft")
    return faults


@Rule("file-truncated", FAMILY, "error", "structure", effect="fails")
def file_truncated(run: Run) -> list[FileFault]:
    """Checks that each weights file is as long as its header says.

    Why: An interrupted download or copy leaves a file that looks normal in a directory listing.
    Fix: Download or export the file again.
    """
    return _weight_faults(run, "file-truncated")


@Rule("file-corrupt", FAMILY, "error", "structure", effect="fails")
def file_corrupt(run: Run) -> list[FileFault]:
    """Checks that each weights file is well formed, with no gaps, overlaps or duplicate names.

    Why: Loaders reject most malformed files. If two tensors have the same name, they silently use the last one.
    Fix: Download or export the file again.
    """
    return _weight_faults(run, "file-corrupt")


@Rule("shard-index", FAMILY, "error", "structure", effect="fails")
def shard_index(run: Run) -> list[FileFault]:
    """Checks that every shard is present and matches the shard index.

    The index must list each tensor once, under the shard that contains it.

    Why: If the index disagrees with the shards, an upload was incomplete or files from two saves were mixed.
    Fix: Copy every shard, or save the checkpoint again.
    """
    return _weight_faults(run, "shard-index")


@Rule("stray-weights", FAMILY, "error", "structure", effect="fails", engine_topic="tensors")
def stray_weights(run: Run) -> list[FileFault]:
    """Checks that the folder has no extra weights file that an engine would load.

    An extra file is an error if it repeats the draft's tensors.

    Why: Without a shard index, the engines load every file with the same extension. A backup file can then silently
    replace the draft's weights.
    Fix: Move the extra file out of the folder.
    """
    return _weight_faults(run, "stray-weights")
