"""The attention backend and the cache type that a draft inherits from the target's flags in vLLM.

From v1/attention/backend.py, v1/spec_decode/ and v1/worker/gpu/spec_decode/.
"""

from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.vllm import CONFIG, RUNNER
from eagle3_spec.facts.parsers import Backend, Parser, load_parser
from eagle3_spec.spec.target import TargetSpec

_KINDS = {"plain": "non-MLA attention", "mla": "MLA", "sparse": "sparse attention"}
_PORTABLE_BACKENDS = {"plain": "TRITON_ATTN", "mla": "TRITON_MLA"}


def attention_issues(release: str, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
    parser, kind = load_parser("vllm", release), "mla" if draft.from_weights.mla else "plain"
    by_runner = {
        runner: _backend_issue(parser, backend, kind, flags) or _cache_issue(parser, backend, kind, flags)
        for runner, backend in _draft_backends(parser, draft.target, flags).items()
    }
    failing = [(runner, issue) for runner, issue in by_runner.items() if issue]
    if len(failing) == len(by_runner):
        yield failing[-1][1]
    elif failing:
        runner, issue = failing[0]
        fix = f"Choose the other runner with {RUNNER}={int(runner == 'V1')}, or drop the flag."
        reason = f"may choose its {runner} model runner, and then {issue.reason}"
        yield replace(issue, effect="unknown", reason=reason, fix=fix)
    elif draft.target:
        yield from _target_issues(parser, draft.target, flags)


def _target_issues(parser: Parser, target: TargetSpec, flags: Flags) -> Iterator[Issue]:
    backend, other = parser.backends.get(flags.backend or ""), "plain" if target.mla else "mla"
    if backend and backend.attention == other:
        reason = f"may refuse {backend.name} for the target, because that backend supports only {_KINDS[other]}"
        yield Issue("unknown", reason, fix="Drop the target's attention backend.")
    if target.sparse_attention and "fp8" in (flags.cache_type or "") and not flags.draft_cache_type:
        reason = "may switch this target's KV cache dtype to fp8_ds_mla, which the draft inherits but does not support"
        yield Issue("unknown", reason, fix=_cache_fix(parser))


def _draft_backends(parser: Parser, target: TargetSpec | None, flags: Flags) -> dict[str, Backend | None]:
    """The draft's backend under each model runner that may be used. None if vLLM picks one that fits the draft."""
    names = {
        "V1": flags.draft_backend if "v1-separate-backend" in parser.behaviours else flags.backend,
        "V2": (flags.draft_backend if "v2-backend-key" in parser.behaviours else None) or flags.backend,
    }
    if "v1-runner" not in parser.behaviours:
        runners = ["V2"]
    elif flags.runner:
        runners = [flags.runner]
    elif target and target.mla and target.architecture not in parser.lists.get("v2-targets", [target.architecture]):
        runners = ["V1"]  # the MLA targets that EAGLE-3 runs on all have experts
    else:
        runners = ["V1", "V2"] if "runner-choice" in parser.behaviours else ["V1"]
    return {runner: parser.backends.get(names[runner] or "") for runner in runners}


def _backend_issue(parser: Parser, backend: Backend | None, kind: str, flags: Flags) -> Issue | None:
    if backend is None or backend.attention == kind:
        return None
    is_inherited = backend.name != flags.draft_backend
    whose = "the target's" if is_inherited else "the"
    given = f"gives the draft {whose} attention backend {backend.name}"
    fix = "Drop the target's attention backend, so that vLLM chooses one for each model."
    if "v2-backend-key" in parser.behaviours or not is_inherited:
        fix = f'Set "attention_backend" in {CONFIG} to one for {_KINDS[kind]}, such as {_PORTABLE_BACKENDS[kind]}.'
    if backend.attention is None:
        return Issue("unknown", f"{given}, which may not support {_KINDS[kind]}", fix=fix)
    return Issue("fails", f"{given}, which supports only {_KINDS[backend.attention]}", "attention", fix=fix)


def _cache_issue(parser: Parser, backend: Backend | None, kind: str, flags: Flags) -> Issue | None:
    if (cache_type := flags.draft_cache_type or flags.cache_type or "auto") == "auto":
        return None
    takers = {item.attention for item in parser.backends.values() if cache_type in item.cache_types}
    if takers and kind not in takers and cache_type not in ("float16", "bfloat16"):
        refusal = f"no backend for {_KINDS[kind]} supports"
    elif backend and not backend.has_other_cache_types and cache_type not in backend.cache_types:
        refusal = f"its attention backend {backend.name} does not support"
    else:
        return None
    whose = "the" if flags.draft_cache_type else "the target's"
    reason = f"gives the draft {whose} KV cache dtype {cache_type}, which {refusal}"
    return Issue("fails", reason, "attention", fix=_cache_fix(parser))


def _cache_fix(parser: Parser) -> str:
    has_key = "kv_cache_dtype" in parser.lists["speculative-config"]
    return f'Set "kv_cache_dtype": "auto" in {CONFIG}.' if has_key else "Set --kv-cache-dtype auto."
