"""Will the engines serve it?"""

from collections.abc import Iterator

from eagle3_spec.engines.judge import Judgement
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.rules.registry import EXPLAINED, Problem, Skipped, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.wording import listing

# Both engines pad a vocabulary to a multiple of this before they split it.
_VOCABULARY_STEP = 64


@rule("tensor-parallel", "error", "config")
def tensor_parallel(run: Run) -> Iterator[Problem]:
    """The draft splits over the GPUs given with `--tp`: its heads, its MLP and its padded vocabularies.

    Why: The engines raise at start-up, after they have loaded the target.
    Mend: Choose another size. In vLLM, draft_tensor_parallel_size 1 keeps the draft whole.
    """
    if (size := run.options.tp) is None:
        raise Skipped("no tensor-parallel size was given")
    spec = run.best_spec(
        "num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size", "draft_vocab_size"
    )
    splits = {field: getattr(spec, field) % size == 0 for field in ("num_attention_heads", "intermediate_size")}
    # Fewer key/value heads than GPUs are copied.
    splits["num_key_value_heads"] = (
        spec.mla or spec.num_key_value_heads % size == 0 or size % spec.num_key_value_heads == 0
    )
    if run.options.engines != ("sglang",):  # SGLang pads further, until it fits
        for field in ("vocab_size", "draft_vocab_size"):
            splits[field] = -(-getattr(spec, field) // _VOCABULARY_STEP) * _VOCABULARY_STEP % size == 0
    if uneven := [field for field, even in splits.items() if not even]:
        sizes = listing((f"{field} {getattr(spec, field)}" for field in uneven), 5)
        yield Problem(
            f"A tensor-parallel size of {size} does not divide {sizes}.", "Choose another --tp.", spec.place(uneven[0])
        )
    elif run.options.target and (heads := run.target.heads) and heads % size:
        yield Problem(
            f"A tensor-parallel size of {size} does not divide the target's {heads} heads.", "Choose another --tp."
        )


@rule("engine-verdict", "warning", "config")
def engine_verdict(run: Run) -> Iterator[Problem]:
    """SGLang and vLLM serve the draft as it is meant. For an engine named with `--engine`, a failure is an error.

    Why: A draft can meet the contract and still be wrong in one engine, mostly without a word.
    Mend: `eagle3-spec fix` rewrites what can be rewritten, and `eagle3-spec launch` prints the flags.
    """
    named, reported = run.options.engines, {finding.rule for finding in run.findings}
    judgements = run.judgements
    if not named and any(finding.severity == "error" for finding in run.findings):
        raise Skipped(EXPLAINED)
    explained = False
    for key in named or judgements:
        judgement = judgements[key]
        issues = [
            issue for issue in judgement.issues if issue.kind != "unknown" and (named or issue.rule not in reported)
        ]
        explained |= not issues and judgement.name in ("fails", "degrades")
        if issues:
            effect = "fails on" if judgement.name == "fails" else "silently degrades"
            yield Problem(
                f"{judgement.engine.label} {effect} this draft: {'; '.join(issue.reason for issue in issues)}.",
                _mend(judgement, key),
                next((issue.place for issue in issues if issue.place), None),
                expected="ok",
                actual=judgement.name,
                severity="error" if named else None,
                engine=key,
            )
    for judgement in (judgements[key] for key in named if judgements[key].name == "unknown"):
        reasons = "; ".join(issue.reason for issue in judgement.issues)
        raise CannotCheckError(f"The verdict of {judgement.engine.label} is unknown: {reasons}.")
    if not named and run.options.target is None:
        raise Skipped("no target was given")
    if explained:
        raise Skipped(EXPLAINED)


def _mend(judgement: Judgement, key: str) -> str:
    if judgement.obstacles:
        return f"Try `eagle3-spec fix --engine {key}`, which says why if it cannot. Or serve with another engine."
    return f"Launch it with the flags that `eagle3-spec launch --engine {key}` prints."
