"""The SGLang server flags that a draft needs, and what goes wrong without them. Based on srt/arg_groups/."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.sglang import (
    DRAFT_BACKEND,
    DRAFT_CACHE_TYPE,
    DRAFT_QUANTISATION,
    DRAFT_REVISION,
    LONGER_CONTEXT,
    STEPS,
    TOPK,
    WINDOW,
)
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec, auto_dtype
from eagle3_spec.wording import clip, flag, listing, shell_join

if TYPE_CHECKING:
    from eagle3_spec.facts.parsers import ParserFacts

_PORTABLE_BACKEND = "triton"
# The target classes for which SGLang drafts a tree if the command does not set a top-k.
_TREES_BY_DEFAULT = ("LlamaForCausalLM", "Grok1ForCausalLM", "Grok1VForCausalLM")
# The kinds of draft layer that each of these attention backends supports. These backends cannot draft a tree.
_LIMITED_BACKENDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("trtllm_mla", "cutedsl_mla", "cutlass_mla", "flashmla", "tokenspeed_mla"), ("mla",)),
    **dict.fromkeys(("dsa", "nsa", "dsv4", "torch_native", "flex_attention"), ()),
    "trtllm_mha": ("llama", "qwen3"),
}
_COMMON_CACHE_TYPES = (None, "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_GPUS = ("Ampere", "Hopper", "Blackwell", "Blackwell RTX", "AMD")


class SGLangServer(Engine):
    """SGLang's flags and launch command. A subclass adds how SGLang loads the drafts of one algorithm."""

    name = "sglang"
    title = "SGLang"

    def _class_defaults(self, target: TargetSpec | None) -> Mapping[str, Any]:
        """Return the server's defaults for the target's class. Those for a sparse or quantised variant come first."""
        if target is None:
            return {}
        keys = [f"{target.architecture} {target.quantisation_method}", target.architecture]
        if target.sparse_attention:
            keys.insert(0, f"{target.architecture} index_topk")
        return next((self.release.server_defaults[key] for key in keys if key in self.release.server_defaults), {})

    def forced_dtype(self, target: TargetSpec | None) -> str | None:
        return self._class_defaults(target).get("dtype")

    def _needed_dtype(self, draft: Checkpoint) -> str | None:
        """Return the target's dtype if the draft would run in a different one without --dtype, and otherwise None."""
        if draft.target is None or self.forced_dtype(draft.target):
            return None
        target_dtype = auto_dtype(draft.target.dtype, draft.target.model_type)
        draft_dtype = auto_dtype(draft.from_weights.dtype, draft.from_weights.model_type)
        return target_dtype if target_dtype != draft_dtype else None

    def _target_backends(self, draft: Checkpoint, flags: Flags) -> dict[str, str]:
        """Return the target's attention backend on each kind of GPU."""
        if flags.backend:
            return dict.fromkeys(_GPUS, flags.backend)
        if draft.target is None:
            return {}
        defaults = self.release.server_defaults["mla" if draft.target.mla else "dense"]["backends"]
        if _drafts_tree(draft, flags):  # SGLang uses these general defaults only when it drafts a single chain
            defaults = {}
        return {**defaults, **self._class_defaults(draft.target).get("backends", {})}

    def _crashing_backends(self, draft: Checkpoint, flags: Flags) -> dict[str, str]:
        """Return the draft's attention backend on each kind of GPU where that backend does not support the draft."""
        if not self.uses_target_backend:  # SGLang then replaces any backend that the draft cannot use
            return {}
        if flags.draft_backend:
            backends = dict.fromkeys(_GPUS, flags.draft_backend)
        elif flags.prefill_backend and not _supports(flags.prefill_backend, draft):
            backends = dict.fromkeys(_GPUS, flags.prefill_backend)
        else:
            backends = self._target_backends(draft, flags)  # the draft inherits them
        return {gpu: backend for gpu, backend in backends.items() if not _supports(backend, draft)}

    def _backend_issues(self, draft: Checkpoint, flags: Flags) -> Iterator[tuple[Issue, bool]]:
        """Yield (issue, affects_all_gpus) for each problem with an attention backend."""
        if crashing := self._crashing_backends(draft, flags):
            backend_flag = DRAFT_BACKEND if self.has("draft-backend-flag") else "--attention-backend"
            problem = "crashes on an MLA draft" if draft.from_weights.mla else "crashes on a Llama-style draft"
            yield _issue_for_backends(crashing, problem, f"Set {backend_flag} {_PORTABLE_BACKEND}.")
        limited = {gpu: name for gpu, name in self._target_backends(draft, flags).items() if name in _LIMITED_BACKENDS}
        if limited and _drafts_tree(draft, flags):
            yield _issue_for_backends(limited, "rejects tree drafting (top-k above 1)", f"Set {TOPK} 1, and {STEPS}.")

    def gpu_issues(self, draft: Checkpoint, flags: Flags) -> list[Issue]:
        return [issue for issue, affects_all_gpus in self._backend_issues(draft, flags) if not affects_all_gpus]

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
        spec = draft.from_config
        yield from _context_issues(draft, flags)
        if not flags.dtype and (dtype := self._needed_dtype(draft)):
            reason = f"crashes because it runs the draft in {auto_dtype(spec.dtype, spec.model_type)}"
            fix = f"Set --dtype {dtype}."
            yield Issue("fails", f"{reason} and the target in {dtype}", "dtype", spec.path_of("dtype"), fix=fix)
        yield from self._quantisation_issues(draft, flags)
        yield from self._cache_issues(draft, flags)
        for backend in dict.fromkeys((flags.backend, flags.draft_backend)):
            if backend and backend not in self.release.choices["attention-backend"]:
                fix = f"Choose a backend that this release has, such as {_PORTABLE_BACKEND}."
                yield Issue("unknown", f"is not known to have the attention backend {clip(backend)}", fix=fix)
        yield from (issue for issue, affects_all_gpus in self._backend_issues(draft, flags) if affects_all_gpus)

    def _parser_facts(self) -> "ParserFacts":
        from eagle3_spec.facts.parsers import load_parser  # only a user's own command needs these facts

        return load_parser(self.name, self.release.version)

    def _quantisation_issues(self, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
        """Check the draft's quantisation method, which is the target's --quantization unless a flag overrides it."""
        method = flags.draft_quantisation
        if method is None or method in ("unquant", "fp8") or draft.from_config.quantised:
            return
        facts = self._parser_facts()
        fix = f"Set {DRAFT_QUANTISATION} unquant." if DRAFT_QUANTISATION in facts.flags else "Remove --quantization."
        if method in facts.lists.get("stored-quantisations", ()):
            reason = f"loads this unquantised draft as {method}, and crashes because it finds no quantization_config"
            yield Issue("fails", reason, fix=fix)
        else:
            yield Issue("unknown", f"may fail to load this unquantised draft as {clip(method)}", fix=fix)

    def _cache_issues(self, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
        """Check the draft's KV cache dtype, which is the target's --kv-cache-dtype unless a flag overrides it."""
        cache_type = flags.draft_cache_type or flags.cache_type
        target = draft.target
        # A draft whose attention runs like the target's supports every KV cache dtype that the target supports.
        is_like_target = target and target.mla == draft.from_weights.mla and not target.sparse_attention
        has_draft_flags = flags.draft_cache_type or flags.draft_backend not in (None, flags.backend)
        if cache_type not in _COMMON_CACHE_TYPES and (has_draft_flags or not is_like_target):
            cache_flag = DRAFT_CACHE_TYPE if DRAFT_CACHE_TYPE in self._parser_facts().flags else "--kv-cache-dtype"
            reason = f"gives the draft the KV cache dtype {clip(str(cache_type))}, which its attention may not support"
            yield Issue("unknown", reason, fix=f"Set {cache_flag} auto.")

    def splits(self, spec: DraftSpec, tp: int) -> dict[str, bool]:
        # SGLang pads a vocabulary until it splits evenly, so the vocabulary sizes never fail.
        return {name: is_even for name, is_even in super().splits(spec, tp).items() if "vocab" not in name}

    def window_fix(self, draft: Checkpoint) -> str | None:
        if window := self.window_for_flag(draft):
            return f"Set {WINDOW} {window}."
        return None if draft.from_weights.windows else f"Remove {WINDOW}."

    def window_for_flag(self, draft: Checkpoint) -> int | None:
        """Return the value for the window flag, which applies to every layer and excludes the current position."""
        spec = draft.from_weights
        flag_applies = self.has("window-flag") and not spec.mla and len(spec.windows) == spec.num_hidden_layers
        return max(spec.windows[0] - 1, 1) if flag_applies else None

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        flags = super().needed_flags(draft, asked)
        target = draft.target
        crashing = self._crashing_backends(draft, flags)
        if crashing and self.has("draft-backend-flag"):
            flags = replace(flags, draft_backend=_PORTABLE_BACKEND)
        elif 0 < len(crashing) < len(_GPUS):  # the target runs with other backends on some GPUs, so switch it too
            flags = replace(flags, backend=_PORTABLE_BACKEND)
        if target and target.quantised and not draft.from_weights.quantised and self.has("draft-quantisation"):
            flags = replace(flags, draft_quantisation="unquant")
        draft_context = draft.context_length
        context = draft_context if target and draft_context < target.context else None
        return replace(flags, context=context, dtype=self._needed_dtype(draft), window=self.window_for_flag(draft))

    @abstractmethod
    def speculative_flags(self, draft_path: str | None, flags: Flags) -> list[str]:
        """Return the words that select the algorithm, the draft and the number of draft tokens."""

    def command(self, serving: Serving, flags: Flags) -> str:
        words = [
            *(["sglang", "serve"] if self.has("serve-command") else ["python", "-m", "sglang.launch_server"]),
            *flag("--model-path", serving.target),
            *flag("--revision", serving.target_revision),
            *flag("--tp-size", flags.tp),
            *self.speculative_flags(serving.draft, flags),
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

    def notes(self, draft: Checkpoint, serving: Serving, flags: Flags) -> Iterator[str]:
        if flags.context:
            yield (
                f"--context-length limits the server to the draft's {flags.context:,} positions. To serve the target's "
                f"whole context, remove that flag and set {LONGER_CONTEXT}=1. The acceptance rate may then fall."
            )
        for issue, _ in self._backend_issues(draft, Flags()):
            yield f"The command sets an attention backend, because otherwise SGLang {issue.reason}."


def _context_issues(draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
    """Check the server's context length, which SGLang rejects if it is longer than the target's or the draft's."""
    draft_context = draft.context_length
    target_context = draft.target.context if draft.target else draft_context
    context = flags.context or target_context
    longest = min(draft_context, target_context)
    if flags.allows_longer_context or context <= longest:
        return
    if target_context < draft_context:
        reason = f"rejects a --context-length above the target's context length of {target_context:,}"
        path = None
    else:
        whose = "server's" if flags.context else "target's"
        reason = f"rejects a draft whose context length ({draft_context:,}) is shorter than the {whose} ({context:,})"
        path = draft.from_config.path_of("max_position_embeddings")
    fix = f"Set --context-length {longest}, or {LONGER_CONTEXT}=1 in the server's environment."
    if flags.allows_longer_context is None:
        reason += f", unless an environment file that was not read sets {LONGER_CONTEXT}"
    yield Issue("fails" if flags.allows_longer_context is False else "unknown", reason, "context", path, fix=fix)


def _drafts_tree(draft: Checkpoint, flags: Flags) -> bool:
    if flags.branches is None:
        return draft.target is not None and draft.target.architecture in _TREES_BY_DEFAULT
    return flags.branches > 1


def _supports(backend: str, draft: Checkpoint) -> bool:
    return backend not in _LIMITED_BACKENDS or draft.from_weights.layer_kind in _LIMITED_BACKENDS[backend]


def _issue_for_backends(backends: Mapping[str, str], problem: str, fix: str) -> tuple[Issue, bool]:
    """Return (issue, affects_all_gpus) for a problem with these backends, which are keyed by the kind of GPU."""
    affects_all_gpus = len(backends) == len(_GPUS)
    reason = f"{problem} when it uses the attention backend {listing(sorted({*backends.values()}))}"
    if not affects_all_gpus:
        reason += f", which is its default on {listing(backends)} GPUs"
    return Issue("fails", reason, "attention", fix=fix), affects_all_gpus
