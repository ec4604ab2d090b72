"""The vLLM server flags that a draft needs, and what goes wrong without them. Based on config/speculative.py."""

import json
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.vllm import CONFIG, LONGER_CONTEXT, TP
from eagle3_spec.engines.vllm.context import context_issues, drafting_limit, server_limit
from eagle3_spec.facts.configs import can_vllm_open
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import clip, flag, shell_join


class VLLMServer(Engine):
    """vLLM's flags and launch command. A subclass adds how vLLM loads the drafts of one algorithm."""

    name = "vllm"
    title = "vLLM"

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        if draft.target:
            yield from _target_issues(draft.target, flags)
        if flags.backend or flags.draft_backend or flags.cache_type or flags.draft_cache_type:
            # Imported here, because it loads the tables of vLLM's flags, which only --command needs.
            from eagle3_spec.engines.vllm.attention import attention_issues

            yield from attention_issues(self.release.version, draft, flags)
        yield from self._quantisation_issues(draft, flags)
        yield from context_issues(self.release, draft, flags.context)
        yield from _draft_token_issues(draft, flags, self.has_default_draft_tokens(draft, flags))

    def has_default_draft_tokens(self, draft: Checkpoint, flags: Flags) -> bool:
        """Return whether vLLM takes the number of draft tokens from the config if the command does not set it."""
        return draft.parsed.has_key("n_predict") or flags.serves_draft_alone

    def _quantisation_issues(self, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
        """Check the quantisation method that the command applies to the draft."""
        is_inherited = not self.has("draft-quantisation")
        method = flags.quantisation if is_inherited else flags.draft_quantisation
        # FP8 is the only method that is known to quantise an unquantised draft while it loads.
        if method not in (None, draft.quantisation.get("quant_method", "fp8")):
            source = "the target's --quantization" if is_inherited else f'the "quantization" in {CONFIG}'
            fix = "Use a later release." if is_inherited else "Remove that key. vLLM reads the method from the draft."
            yield Issue("unknown", f"applies {source} to the draft, which is not stored in that format", fix=fix)

    def context_cap(self, draft: Checkpoint) -> int | None:
        limit = server_limit(self.release, draft)
        return limit if limit and draft.target and limit < draft.target.context else None

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        flags = super().needed_flags(draft, asked)
        draft_tokens = _allowed_draft_tokens(draft, flags.draft_tokens or 1)
        return replace(flags, draft_tokens=draft_tokens, context=drafting_limit(self.release, draft, None))

    def notes(self, draft: Checkpoint, serving: Serving, flags: Flags) -> Iterator[str]:
        if flags.context:
            yield (
                f"--max-model-len limits the server to {flags.context:,} positions, because this release may stop "
                "drafting for longer requests. To serve those, use the newest release or a draft with a longer context."
            )

    def command(self, serving: Serving, flags: Flags) -> str:
        # Without "method", vLLM guesses the algorithm from the draft's path.
        settings = {"method": flags.method, "model": serving.draft, "num_speculative_tokens": flags.draft_tokens}
        if serving.draft_revision:
            settings["revision"] = serving.draft_revision
        words = [
            *("vllm", "serve", str(serving.target)),
            *flag("--revision", serving.target_revision),
            *flag(TP, flags.tp),
            *flag("--max-model-len", flags.context),
            *(["--trust-remote-code"] if flags.remote_code else []),
            *(CONFIG, json.dumps(settings, ensure_ascii=False)),
        ]
        return shell_join(words)


def _target_issues(target: TargetSpec, flags: Flags) -> Iterator[Issue]:
    if target.model_type and not (target.remote_code or can_vllm_open(target.model_type)):
        reason = f"has no config class for the target's model_type, {clip(target.model_type)}"
        yield Issue("fails", f"{reason}, and the target does not provide one through auto_map", "target")
    if (flags.context or 0) > target.context and not flags.allows_longer_context:
        # With any RoPE scaling but llama3, vLLM derives its own limit, which may differ from the target's context.
        is_certain = target.rope_scaling in (None, "llama3") and flags.allows_longer_context is False
        verb = "rejects" if is_certain else "may reject"
        reason = f"{verb} a --max-model-len above the target's context length of {target.context:,}"
        fix = f"Lower --max-model-len, or set {LONGER_CONTEXT}=1 in the server's environment."
        yield Issue("fails" if is_certain else "unknown", reason, fix=fix)
    if target.quantisation_method == "mxfp4" and flags.dtype not in (None, "bfloat16"):
        yield Issue("fails", "runs an MXFP4 target only in bfloat16", fix="Remove --dtype.")


def _draft_token_issues(draft: Checkpoint, flags: Flags, has_default: bool) -> Iterator[Issue]:
    """Check num_speculative_tokens, which may be left out if the config has a default for it."""
    if flags.draft_tokens:
        allowed = _allowed_draft_tokens(draft, flags.draft_tokens)
        if allowed != flags.draft_tokens:
            reason = f"rejects {flags.draft_tokens} draft tokens, which is not a multiple of the config's n_predict"
            yield Issue("fails", reason, path=("n_predict",), fix=f"Set num_speculative_tokens to {allowed}.")
        return
    if not has_default and not flags.command_issues:  # another mistake in the command may have hidden the number
        yield Issue("fails", "needs the number of draft tokens", fix=f'Set "num_speculative_tokens" in {CONFIG}.')


def _allowed_draft_tokens(draft: Checkpoint, wanted: int) -> int:
    """Round `wanted` down to a multiple of the config's n_predict. vLLM also accepts any number below n_predict."""
    step = draft.parsed.data.get("n_predict")
    return wanted - wanted % step if type(step) is int and 0 < step < wanted else wanted
