"""vLLM's server flags: which a draft needs, and what goes wrong without them. From config/speculative.py."""

import json
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.vllm import CONFIG, LONGER_CONTEXT, TP
from eagle3_spec.engines.vllm.context import context_issues, server_limit, usable_context
from eagle3_spec.facts.configs import can_vllm_open
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import clip, flag, shell_join


class VLLMServer(Engine):
    name, title = "vllm", "vLLM"

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        yield from _target_issues(draft.target, flags) if draft.target else ()
        if flags.backend or flags.draft_backend or flags.cache_type or flags.draft_cache_type:
            from eagle3_spec.engines.vllm.attention import attention_issues  # only a user's command needs its facts

            yield from attention_issues(self.release.version, draft, flags)
        yield from self._quantisation_issues(draft, flags)
        yield from context_issues(self.release, draft, flags)
        if flags.draft_tokens and (usable := _usable_tokens(draft, flags.draft_tokens)) != flags.draft_tokens:
            reason = f"refuses {flags.draft_tokens} draft tokens, which is no multiple of the config's n_predict"
            yield Issue("fails", reason, path=("n_predict",), fix=f"Set num_speculative_tokens to {usable}.")
        if not (
            flags.draft_tokens
            or flags.faults
            or draft.parsed.has_key("n_predict")
            or draft.from_weights.trainer_format.nested
        ):
            yield Issue("fails", "needs the number of draft tokens", fix=f'Set "num_speculative_tokens" in {CONFIG}.')

    def _quantisation_issues(self, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
        """FP8 is the one method that is known to quantise a draft while it is loaded."""
        is_inherited = not self.has("draft-quantisation")
        method = flags.quantisation if is_inherited else flags.draft_quantisation
        if method not in (None, draft.quantisation.get("quant_method", "fp8")):
            source = "the target's --quantization" if is_inherited else f"the quantization in {CONFIG}"
            fix = "Use a later release." if is_inherited else "Drop that key. vLLM reads the method from the draft."
            yield Issue("unknown", f"applies {source} to the draft, which is not stored in that format", fix=fix)

    def context_cap(self, draft: Checkpoint) -> int | None:
        limit = server_limit(self.release, draft)
        return limit if limit and draft.target and limit < draft.target.context else None

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        flags = super().needed_flags(draft, asked)
        tokens = _usable_tokens(draft, flags.draft_tokens or 1)
        return replace(flags, draft_tokens=tokens, context=usable_context(self.release, draft, None))

    def notes(self, draft: Checkpoint, serving: Serving, flags: Flags) -> Iterator[str]:
        if flags.context:
            yield (
                f"--max-model-len limits the server to {flags.context:,} positions, because this release may not "
                "draft beyond them. For longer requests, use the newest release or a draft with a longer context."
            )

    def command(self, serving: Serving, flags: Flags) -> str:
        return _command_line(serving, flags)


def _target_issues(target: TargetSpec, flags: Flags) -> Iterator[Issue]:
    if target.model_type and not (target.remote_code or can_vllm_open(target.model_type)):
        reason = (
            f"has no config class for the target's model_type, {clip(target.model_type)}, and the target names none"
        )
        yield Issue("fails", reason, "target")
    if (flags.context or 0) > target.context and not flags.allows_longer_context:
        # Under other scalings it derives a limit of its own.
        is_sure = target.rope_scaling in (None, "llama3") and flags.allows_longer_context is False
        reason = f"{'refuses' if is_sure else 'may refuse'} a --max-model-len above the target's {target.context:,}"
        fix = f"Lower --max-model-len, or set {LONGER_CONTEXT}=1 in the server's environment."
        yield Issue("fails" if is_sure else "unknown", reason, fix=fix)
    if target.quantisation_method == "mxfp4" and flags.dtype not in (None, "bfloat16"):
        yield Issue("fails", "runs an MXFP4 target only in bfloat16", fix="Drop --dtype.")


def _usable_tokens(draft: Checkpoint, wanted: int) -> int:
    """Above the config's n_predict, the number must be a multiple of it."""
    step = draft.parsed.data.get("n_predict")
    return wanted - wanted % step if type(step) is int and 0 < step < wanted else wanted


def _command_line(serving: Serving, flags: Flags) -> str:
    # Without the method, vLLM guesses it from the path.
    settings = {"method": "eagle3", "model": serving.draft, "num_speculative_tokens": flags.draft_tokens}
    settings |= {"revision": serving.draft_revision} if serving.draft_revision else {}
    words = ["vllm", "serve", str(serving.target), *flag("--revision", serving.target_revision), *flag(TP, flags.tp)]
    words += flag("--max-model-len", flags.context)
    words += ["--trust-remote-code"] if flags.remote_code else []
    return shell_join([*words, CONFIG, json.dumps(settings, ensure_ascii=False)])
