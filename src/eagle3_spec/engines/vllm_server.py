"""vLLM's server flags: which a draft needs, and what goes wrong without them. From config/speculative.py."""

from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines import vllm_command
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.commandline import Command, Line
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.vllm_command import CONFIG, LONGER_CONTEXT
from eagle3_spec.facts.configs import can_vllm_open
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import clip, suggestion


class VLLMServer(Engine):
    name, title = "vllm", "vLLM"

    def other_issues(self, draft: Checkpoint, built: DraftSpec, flags: Flags) -> Iterator[Issue]:
        yield from _target_issues(draft.target, flags) if draft.target else ()
        known = self.release.choices["speculative-config"]
        for key in (key for key in flags.settings if key not in known):
            mend = f"Drop it, or use a release that has it.{suggestion(key, known)}"
            yield Issue("fails", f"has no key {clip(key)} in {CONFIG}", mend=mend)
        if flags.draft_tokens and (usable := _usable_tokens(draft, flags.draft_tokens)) != flags.draft_tokens:
            reason = f"refuses {flags.draft_tokens} draft tokens, which is no multiple of the config's n_predict"
            yield Issue("fails", reason, place=("n_predict",), mend=f"Set num_speculative_tokens to {usable}.")
        if not (flags.draft_tokens or flags.faults or draft.parsed.states("n_predict") or draft.spec.dialect.nested):
            yield Issue("fails", "needs the number of draft tokens", mend=f'Set "num_speculative_tokens" in {CONFIG}.')

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        flags = super().needed_flags(draft, asked)
        return replace(flags, draft_tokens=_usable_tokens(draft, flags.draft_tokens or 1))

    def command(self, serving: Serving, flags: Flags) -> str:
        return vllm_command.write(serving, flags)

    @classmethod
    def read_command(cls, line: Line) -> Command | None:
        return vllm_command.read(line)


def _target_issues(target: TargetSpec, flags: Flags) -> Iterator[Issue]:
    if target.model_type and not (target.remote_code or can_vllm_open(target.model_type)):
        reason = (
            f"has no config class for the target's model_type, {clip(target.model_type)}, and the target names none"
        )
        yield Issue("fails", reason, "target")
    if (flags.context or 0) > target.context and not flags.allows_longer_context:
        is_sure = target.rope_scaling in (None, "llama3")  # under other scalings it derives a limit of its own
        reason = f"{'refuses' if is_sure else 'may refuse'} a --max-model-len above the target's {target.context:,}"
        mend = f"Lower --max-model-len, or set {LONGER_CONTEXT}=1 in front of the command."
        yield Issue("fails" if is_sure else "unknown", reason, mend=mend)
    if target.quantisation_method == "mxfp4" and flags.dtype not in (None, "bfloat16"):
        yield Issue("fails", "runs an MXFP4 target only in bfloat16", mend="Drop --dtype.")


def _usable_tokens(draft: Checkpoint, wanted: int) -> int:
    """Above the config's n_predict, the number must be a multiple of it."""
    step = draft.parsed.data.get("n_predict")
    return wanted - wanted % step if type(step) is int and 0 < step < wanted else wanted
