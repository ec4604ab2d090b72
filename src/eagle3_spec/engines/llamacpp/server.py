"""The commands that convert a draft and its target to GGUF, and start llama-server with the two files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.io.containers import GGUF
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.wording import shell_join

_CONVERT = ("python", "convert_hf_to_gguf.py")
_OUTPUT_TYPES = {"float16": "f16", "float32": "f32"}


class LlamaCppServer(Engine):
    """llama.cpp's flags and launch command. A subclass adds how llama.cpp loads the drafts of one algorithm."""

    name = "llama.cpp"
    title = "llama.cpp"
    aliases = ("llamacpp", "llama-cpp")
    native_container = GGUF

    def splits(self, spec: DraftSpec, tp: int) -> dict[str, bool]:
        return {}  # llama.cpp has no tensor-parallel size

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        return replace(super().needed_flags(draft, asked), remote_code=None, dtype=draft.from_weights.dtype)

    def command(self, serving: Serving, flags: Flags) -> str:
        draft = str(serving.draft)
        target = str(serving.target)
        draft_file = _gguf_name(draft, "-eagle3")
        target_file = _gguf_name(target, "")
        steps = []
        if target_file != target:  # the target is not a GGUF yet
            steps.append([*_CONVERT, target, "--outfile", target_file])
        if draft_file != draft:
            options = ["--target-model-dir", "TARGET" if target_file == target else target]
            options += ["--outtype", _OUTPUT_TYPES.get(str(flags.dtype), "bf16"), "--outfile", draft_file]
            steps.append([*_CONVERT, draft, *options])
        # Without --spec-type, llama-server does not treat the file as an EAGLE-3 draft.
        options = ["--spec-type", "draft-eagle3", "--spec-draft-n-max", str(flags.draft_tokens)]
        steps.append(["llama-server", "-m", target_file, "-md", draft_file, *options])
        return " && ".join(map(shell_join, steps))

    def notes(self, draft: Checkpoint, serving: Serving, flags: Flags) -> Iterator[str]:
        assert draft.target_files is not None
        target = draft.target_files.location
        if not (draft.location.config_container and target.config_container):
            yield "convert_hf_to_gguf.py is in llama.cpp's source folder. It overwrites its output file without asking."
        if not target.config_container:
            yield "If you already have a GGUF of the target, skip its conversion and pass that file to -m."
        elif not draft.location.config_container:
            yield "Replace TARGET with the folder that has the target's config.json and tokenizer."
        for location, name in ((draft.location, serving.draft), (target, serving.target)):
            if location.hub:
                yield f"These commands read local files. Download {location.label}, and replace {name} with its path."
        if flags.tp:
            yield "llama.cpp spreads a model over the GPUs by itself, so the command has no tensor-parallel size."


def _gguf_name(path: str, tag: str) -> str:
    """Return the path itself if it is a GGUF, and otherwise the name of the file to convert the model to."""
    return path if path.endswith(GGUF.suffix) else f"{PurePath(path).name.lstrip('-.') or 'model'}{tag}{GGUF.suffix}"
