"""SGLang's server flags: which a draft needs, and what goes wrong without them. From srt/arg_groups/."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.flags import DRAFT_TOKENS, Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.sglang import (
    ALGORITHM,
    DRAFT,
    DRAFT_BACKEND,
    DRAFT_CACHE_TYPE,
    DRAFT_QUANTISATION,
    DRAFT_REVISION,
    LONGER_CONTEXT,
    STEPS,
    TOKENS,
    TOPK,
    WINDOW,
)
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec, auto_dtype, context_length
from eagle3_spec.wording import clip, flag, listing, shell_join

_PORTABLE_BACKEND = "triton"
_TREES_BY_DEFAULT = ("LlamaForCausalLM", "Grok1ForCausalLM", "Grok1VForCausalLM")
# The attention backends that take only one kind of draft, or none, and never a tree.
_TAKES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("trtllm_mla", "cutedsl_mla", "cutlass_mla", "flashmla", "tokenspeed_mla"), ("mla",)),
    **dict.fromkeys(("dsa", "nsa", "dsv4", "torch_native", "flex_attention"), ()),
    "trtllm_mha": ("llama", "qwen3"),
}
_COMMON_CACHE_TYPES = (None, "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_GPUS = ("Ampere", "Hopper", "Blackwell", "Blackwell RTX", "AMD")


class SGLangServer(Engine):
    name, title = "sglang", "SGLang"

    def _class_defaults(self, target: TargetSpec | None) -> Mapping[str, Any]:
        """What the server sets for the target's class."""
        if target is None:
            return {}
        variants = ["index_topk"] * target.sparse_attention + [target.quantisation_method]
        keys = [*(f"{target.architecture} {variant}" for variant in variants), target.architecture]
        return next((self.release.server_defaults[key] for key in keys if key in self.release.server_defaults), {})

    def forced_dtype(self, target: TargetSpec | None) -> str | None:
        return self._class_defaults(target).get("dtype")

    def _other_dtype(self, draft: Checkpoint) -> str | None:
        """The type that the target runs in, if the draft would run in another."""
        if draft.target is None or self.forced_dtype(draft.target):
            return None
        wanted = auto_dtype(draft.target.dtype, draft.target.model_type)
        return wanted if wanted != auto_dtype(draft.from_weights.dtype, draft.from_weights.model_type) else None

    def _backends(self, draft: Checkpoint, flags: Flags) -> dict[str, str]:
        """The target's attention backend on each kind of GPU. It chooses the usual ones only for a chain."""
        if flags.backend or draft.target is None:
            return dict.fromkeys(_GPUS, flags.backend) if flags.backend else {}
        usual = self.release.server_defaults["mla" if draft.target.mla else "dense"]["backends"]
        return {**({} if _is_tree(draft, flags) else usual), **self._class_defaults(draft.target).get("backends", {})}

    def _unfit_backends(self, draft: Checkpoint, flags: Flags) -> dict[str, str]:
        """By GPU, each backend that the draft would get and that cannot take it. It inherits the target's."""
        chosen = dict.fromkeys(_GPUS, flags.draft_backend) if flags.draft_backend else self._backends(draft, flags)
        kind, prefill = draft.from_weights.layer_kind, flags.prefill_backend or ""
        if not flags.draft_backend and kind not in _TAKES.get(prefill, (kind,)):
            return dict.fromkeys(_GPUS, prefill)
        return {gpu: name for gpu, name in chosen.items() if kind not in _TAKES.get(name, (kind,))}

    def _backend_issues(self, draft: Checkpoint, flags: Flags) -> Iterator[tuple[Issue, bool]]:
        """Each with whether it arises on every GPU."""
        if unfit := self._unfit_backends(draft, flags):
            flag = DRAFT_BACKEND if self.has("draft-backend-flag") else "--attention-backend"
            kind = "an MLA" if draft.from_weights.mla else "a Llama-style"
            reason = f"gives {kind} draft the attention backend {listing(sorted({*unfit.values()}))}, which crashes"
            yield _on_gpus(unfit, reason, f"Set {flag} {_PORTABLE_BACKEND}.")
        chains = {gpu: name for gpu, name in self._backends(draft, flags).items() if name in _TAKES}
        if chains and _is_tree(draft, flags):
            reason = f"refuses a tree of drafts with the attention backend {listing(sorted({*chains.values()}))}"
            yield _on_gpus(chains, reason, "Set --speculative-eagle-topk 1, and --speculative-num-steps.")

    def gpu_issues(self, draft: Checkpoint, flags: Flags) -> list[Issue]:
        return [issue for issue, everywhere in self._backend_issues(draft, flags) if not everywhere]

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        spec = draft.from_config
        yield from _context_issues(draft, flags)
        if not flags.dtype and (dtype := self._other_dtype(draft)):
            reason = f"runs the draft in {auto_dtype(spec.dtype, spec.model_type)} and the target in {dtype}"
            yield Issue("fails", reason, "dtype", spec.path_of("dtype"), fix=f"Set --dtype {dtype}.")
        yield from self._inherited_issues(draft, flags)
        known = self.release.choices["attention-backend"]
        for name in filter(None, dict.fromkeys((flags.backend, flags.draft_backend))):
            if name not in known:
                fix = f"Choose one that it has, such as {_PORTABLE_BACKEND}."
                yield Issue("unknown", f"is not known to have the attention backend {clip(name)}", fix=fix)
        yield from (issue for issue, everywhere in self._backend_issues(draft, flags) if everywhere)

    def _inherited_issues(self, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
        """The draft gets the target's --quantization and --kv-cache-dtype, unless it has flags of its own."""
        method, cache_type = flags.draft_quantisation, flags.draft_cache_type or flags.cache_type
        if method in (None, "unquant") and cache_type in _COMMON_CACHE_TYPES:
            return
        from eagle3_spec.facts.parsers import load_parser  # only a user's command needs these facts

        parser = load_parser(self.name, self.release.version)
        if method not in (None, "unquant", "fp8") and not draft.from_config.quantised:
            fix = f"Set {DRAFT_QUANTISATION} unquant." if DRAFT_QUANTISATION in parser.flags else "Drop --quantization."
            if method in parser.lists.get("stored-quantisations", ()):
                yield Issue("fails", f"loads this unquantised draft as {method}, and finds no config for it", fix=fix)
            else:
                yield Issue("unknown", f"may fail to load this unquantised draft as {clip(str(method))}", fix=fix)
        # A draft whose attention runs as the target's does takes any cache type that the target takes.
        is_like_target = (
            draft.target and draft.target.mla == draft.from_weights.mla and not draft.target.sparse_attention
        )
        has_own = flags.draft_cache_type or flags.draft_backend not in (None, flags.backend)
        if cache_type not in _COMMON_CACHE_TYPES and (has_own or not is_like_target):
            fix = f"Set {DRAFT_CACHE_TYPE if DRAFT_CACHE_TYPE in parser.flags else '--kv-cache-dtype'} auto."
            reason = f"gives the draft the KV cache dtype {clip(str(cache_type))}, which its attention may not support"
            yield Issue("unknown", reason, fix=fix)

    def window_fix(self, draft: Checkpoint) -> str | None:
        if window := self._window(draft):
            return f"Set {WINDOW} {window}."
        return None if draft.from_weights.windows else f"Drop {WINDOW}."

    def _window(self, draft: Checkpoint) -> int | None:
        """The value for its window flag, which counts only the earlier positions, and applies to every layer."""
        spec = draft.from_weights
        fits = self.has("window-flag") and not spec.mla and len(spec.windows) == spec.num_hidden_layers
        return max(spec.windows[0] - 1, 1) if fits else None

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        flags, target, own = super().needed_flags(draft, asked), draft.target, context_length(draft.parsed.data)
        unfit = self._unfit_backends(draft, flags)
        if unfit and self.has("draft-backend-flag"):
            flags = replace(flags, draft_backend=_PORTABLE_BACKEND)
        elif 0 < len(unfit) < len(_GPUS):  # the target can do without that backend, since some GPUs do
            flags = replace(flags, backend=_PORTABLE_BACKEND)
        if target and target.quantised and not draft.from_weights.quantised and self.has("draft-quantisation"):
            flags = replace(flags, draft_quantisation="unquant")
        context = own if target and own < target.context else None
        return replace(flags, context=context, dtype=self._other_dtype(draft), window=self._window(draft))

    def command(self, serving: Serving, flags: Flags) -> str:
        return _command_line(serving, flags, self.has("serve-command"))

    def notes(self, draft: Checkpoint, serving: Serving, flags: Flags) -> Iterator[str]:
        if flags.context:
            yield (
                f"--context-length limits the server to the draft's {flags.context:,} positions. To serve the target's "
                f"whole context, drop it and set {LONGER_CONTEXT}=1. Acceptance may then fall."
            )
        for issue, _ in self._backend_issues(draft, Flags()):
            yield f"The command names an attention backend, because otherwise SGLang {issue.reason}."


def _context_issues(draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
    """SGLang refuses a context that is longer than the target's or the draft's, unless a variable allows it."""
    own, target = context_length(draft.parsed.data), draft.target
    context = flags.context or (target.context if target else own)
    longest = min(own, target.context if target else own)
    if flags.allows_longer_context or context <= longest:
        return
    if longest < own:
        reason, path = f"refuses a --context-length above the target's {longest:,}", None
    else:
        whose = "server's" if flags.context else "target's"
        reason = f"refuses a draft whose context, {own:,}, is shorter than the {whose}, {context:,}"
        path = draft.from_config.path_of("max_position_embeddings")
    fix = f"Set --context-length {longest}, or {LONGER_CONTEXT}=1 in the server's environment."
    if flags.allows_longer_context is None:
        reason += f", unless an environment file that was not read sets {LONGER_CONTEXT}"
    yield Issue("fails" if flags.allows_longer_context is False else "unknown", reason, "context", path, fix=fix)


def _is_tree(draft: Checkpoint, flags: Flags) -> bool:
    if flags.branches is None:
        return draft.target is not None and draft.target.architecture in _TREES_BY_DEFAULT
    return flags.branches > 1


def _on_gpus(gpus: Mapping[str, str], reason: str, fix: str) -> tuple[Issue, bool]:
    everywhere = len(gpus) == len(_GPUS)
    return Issue(
        "fails", reason if everywhere else f"on {listing(gpus)} GPUs {reason}", "attention", fix=fix
    ), everywhere


def _command_line(serving: Serving, flags: Flags, has_serve_command: bool) -> str:
    steps = flags.draft_tokens or DRAFT_TOKENS
    words = [
        *(["sglang", "serve"] if has_serve_command else ["python", "-m", "sglang.launch_server"]),
        *flag("--model-path", serving.target),
        *flag("--revision", serving.target_revision),
        *flag("--tp-size", flags.tp),
        *(ALGORITHM, "EAGLE3", *flag(DRAFT, serving.draft), STEPS, str(steps), TOPK, "1", TOKENS, str(steps + 1)),
        *flag(DRAFT_REVISION, serving.draft_revision),
        *flag(DRAFT_QUANTISATION, flags.draft_quantisation),
        *flag(WINDOW, flags.window),
        *flag(DRAFT_BACKEND, flags.draft_backend),
        *flag("--attention-backend", flags.backend),
        *flag("--context-length", flags.context),
        *flag("--dtype", flags.dtype),
        *(["--trust-remote-code"] if flags.remote_code else []),
    ]
    return shell_join(words)
