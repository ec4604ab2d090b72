"""Check the attention backend and the KV cache dtype that a draft inherits from the target's flags in vLLM.

Based on vLLM's v1/attention/backend.py, v1/spec_decode/ and v1/worker/gpu/spec_decode/.
"""

from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.vllm import CONFIG, RUNNER_VARIABLE
from eagle3_spec.facts.parsers import Backend, ParserFacts, load_parser
from eagle3_spec.spec.target import TargetSpec

# The kinds of attention, as in `Backend.attention`, with their names in messages.
_TITLES = {"plain": "non-MLA attention", "mla": "MLA", "sparse": "sparse attention"}
_PORTABLE_BACKENDS = {"plain": "TRITON_ATTN", "mla": "TRITON_MLA"}


def attention_issues(version: str, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
    """Yield the problems with these flags. A problem is certain only if every possible model runner has it."""
    facts = load_parser("vllm", version)
    attention = "mla" if draft.from_weights.mla else "plain"
    by_runner = {
        runner: _backend_issue(facts, backend, attention, flags) or _cache_issue(facts, backend, attention, flags)
        for runner, backend in _draft_backends(facts, draft.target, flags).items()
    }
    failing = {runner: issue for runner, issue in by_runner.items() if issue}
    if failing:
        runner, issue = failing.popitem()
        if not all(by_runner.values()):  # the other model runner works
            fix = f"Set {RUNNER_VARIABLE}={int(runner == 'V1')} to choose the other model runner, or remove the flag."
            reason = f"may choose its {runner} model runner, and then {issue.reason}"
            issue = replace(issue, effect="unknown", reason=reason, fix=fix)
        yield issue
    elif draft.target:
        yield from _target_issues(facts, draft.target, flags)


def _target_issues(facts: ParserFacts, target: TargetSpec, flags: Flags) -> Iterator[Issue]:
    backend = facts.backends.get(flags.backend or "")
    wrong_attention = "plain" if target.mla else "mla"
    if backend and backend.attention == wrong_attention:
        reason = f"may reject {backend.name} for the target, because that backend supports only"
        yield Issue("unknown", f"{reason} {_TITLES[wrong_attention]}", fix="Remove the target's attention backend.")
    if target.sparse_attention and "fp8" in (flags.cache_type or "") and not flags.draft_cache_type:
        reason = "may switch this target's KV cache dtype to fp8_ds_mla, which the draft inherits but does not support"
        yield Issue("unknown", reason, fix=_cache_fix(facts))


def _draft_backends(facts: ParserFacts, target: TargetSpec | None, flags: Flags) -> dict[str, Backend | None]:
    """Return the draft's backend for each model runner that vLLM may use. None means that vLLM picks a suitable one."""
    names = {
        "V1": flags.draft_backend if "v1-separate-backend" in facts.behaviours else flags.backend,
        "V2": (flags.draft_backend if "v2-backend-key" in facts.behaviours else None) or flags.backend,
    }
    v2_targets = facts.lists.get("v2-targets")  # only some releases list the classes that use V2 by default
    if "v1-runner" not in facts.behaviours:
        runners = ["V2"]
    elif flags.runner:
        runners = [flags.runner]
    elif target and target.mla and v2_targets and target.architecture not in v2_targets:
        runners = ["V1"]  # all the MLA targets that support EAGLE-3 are MoE models, and those use V2 only if listed
    else:
        runners = ["V1", "V2"] if "runner-choice" in facts.behaviours else ["V1"]
    return {runner: facts.backends.get(names[runner] or "") for runner in runners}


def _backend_issue(facts: ParserFacts, backend: Backend | None, attention: str, flags: Flags) -> Issue | None:
    if backend is None or backend.attention == attention:
        return None
    is_inherited = backend.name != flags.draft_backend
    whose = "the target's" if is_inherited else "the"
    reason = f"gives the draft {whose} attention backend {backend.name}"
    if "v2-backend-key" in facts.behaviours or not is_inherited:
        choice = f"a backend for {_TITLES[attention]}, such as {_PORTABLE_BACKENDS[attention]}"
        fix = f'Set "attention_backend" in {CONFIG} to {choice}.'
    else:
        fix = "Remove the target's attention backend, so that vLLM chooses one for each model."
    if backend.attention is None:
        return Issue("unknown", f"{reason}, which may not support {_TITLES[attention]}", fix=fix)
    return Issue("fails", f"{reason}, which supports only {_TITLES[backend.attention]}", "attention", fix=fix)


def _cache_issue(facts: ParserFacts, backend: Backend | None, attention: str, flags: Flags) -> Issue | None:
    cache_type = flags.draft_cache_type or flags.cache_type or "auto"
    if cache_type == "auto":
        return None
    supporting = {known.attention for known in facts.backends.values() if cache_type in known.cache_types}
    if supporting and attention not in supporting and cache_type not in ("float16", "bfloat16"):
        problem = f"no backend for {_TITLES[attention]} supports"
    elif backend and not backend.has_other_cache_types and cache_type not in backend.cache_types:
        problem = f"the draft's attention backend {backend.name} does not support"
    else:
        return None
    whose = "the" if flags.draft_cache_type else "the target's"
    reason = f"gives the draft {whose} KV cache dtype {cache_type}, which {problem}"
    return Issue("fails", reason, "attention", fix=_cache_fix(facts))


def _cache_fix(facts: ParserFacts) -> str:
    has_key = "kv_cache_dtype" in facts.lists["speculative-config"]
    return f'Set "kv_cache_dtype": "auto" in {CONFIG}.' if has_key else "Set --kv-cache-dtype auto."
