"""The commands that convert a draft and its target to GGUF, and start llama-server on them."""

from collections.abc import Iterator
from pathlib import PurePath

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.io.containers import GGUF
from eagle3_spec.wording import shell_join

_CONVERT = ("python", "convert_hf_to_gguf.py")
_TYPES = {"float16": "f16", "float32": "f32"}


def write(serving: Serving, flags: Flags) -> str:
    draft, target, steps = str(serving.draft), str(serving.target), []
    draft_file, target_file = _file_for(draft, "-eagle3"), _file_for(target, "")
    if target_file != target:
        steps.append([*_CONVERT, target, "--outfile", target_file])
    if draft_file != draft:
        options = ["--target-model-dir", "TARGET" if target_file == target else target]
        options += ["--outtype", _TYPES.get(str(flags.dtype), "bf16"), "--outfile", draft_file]
        steps.append([*_CONVERT, draft, *options])
    # Without the type, llama-server does not take the file for an EAGLE-3 draft.
    options = ["--spec-type", "draft-eagle3", "--spec-draft-n-max", str(flags.draft_tokens)]
    return " && ".join(map(shell_join, [*steps, ["llama-server", "-m", target_file, "-md", draft_file, *options]]))


def _file_for(path: str, mark: str) -> str:
    return path if path.endswith(GGUF.suffix) else f"{PurePath(path).name.lstrip('-.') or 'model'}{mark}{GGUF.suffix}"


def notes(draft: Checkpoint, serving: Serving, flags: Flags) -> Iterator[str]:
    assert draft.target_files is not None
    own, target = draft.location, draft.target_files.location
    if not (own.config_container and target.config_container):
        yield "convert_hf_to_gguf.py is in llama.cpp's source folder. It overwrites its output file without asking."
    if not target.config_container:
        yield "If you have a GGUF of the target, leave out its conversion, and give that file after -m."
    elif not own.config_container:
        yield "In place of TARGET, write the folder with the target's config.json and tokenizer."
    for location, name in ((own, serving.draft), (target, serving.target)):
        if location.hub:
            yield f"These commands read local files. Download {location.label}, and write its path in place of {name}."
    if flags.tp:
        yield "llama.cpp spreads a model over the GPUs by itself, so the command has no tensor-parallel size."
