"""Take a draft's accept length from the user or from a probe, and predict it for other numbers of draft tokens."""

from dataclasses import dataclass, replace

from eagle3_spec.commands.arguments import check_range
from eagle3_spec.errors import UsageError
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.spec.settings import DRAFT_TOKENS

_BISECTIONS = 40


@dataclass(frozen=True)
class Drafting:
    """How tokens are drafted, and how many are accepted."""

    steps: int
    topk: int
    tree_tokens: int | None
    measured: dict[int, float]
    """The accept length for each number of steps that was measured. Empty if there is none."""

    @property
    def accept_length(self) -> float | None:
        return accept_length_at(self.steps, self.measured) if self.measured else None


def given_drafting(
    accept_length: float | None, steps: int | None, topk: int | None, tree_tokens: int | None
) -> Drafting:
    steps = steps or DRAFT_TOKENS
    topk = topk or 1
    if topk == 1 and tree_tokens == steps + 1:  # this tree is a chain
        tree_tokens = None
    if (topk > 1) != (tree_tokens is not None):
        raise UsageError("A tree needs both --tree-tokens and a --topk of 2 or more. For a chain, give neither.")
    if tree_tokens and tree_tokens > (largest := 1 + topk + (steps - 1) * topk**2):
        raise UsageError(
            f"A tree with {steps} steps and --topk {topk} has at most {largest} tokens. Lower --tree-tokens."
        )
    name = f"With --draft-tokens {steps}, the accept length"
    check_range(name, accept_length, 1, min(steps + 1, tree_tokens or steps + 1))
    return Drafting(steps, topk, tree_tokens, {} if accept_length is None else {steps: accept_length})


def probed_drafting(report: ProbeReport, steps: int | None, topk: int | None, tree_tokens: int | None) -> Drafting:
    server = report.server
    probed_steps = (server.draft_steps if server else len(report.steps)) or steps
    if not probed_steps:
        raise UsageError("The server did not report how many tokens it drafts. Give that number as --draft-tokens.")
    shape = (server.topk, server.tree_tokens) if server else (1, None)
    probed = given_drafting(report.accept_length, probed_steps, *shape)
    has_other_depth = probed.tree_tokens and steps not in (None, probed.steps)
    if topk not in (None, probed.topk) or tree_tokens not in (None, probed.tree_tokens) or has_other_depth:
        raise UsageError("A tree's accept length must be measured with that tree. Use `probe --server` to measure it.")
    by_steps = {number: step.accept_length for number, step in enumerate(report.steps, 1) if step.accept_length}
    return replace(probed, steps=steps or probed.steps, measured=by_steps | probed.measured)


def accept_length_at(draft_tokens: int, measured: dict[int, float]) -> float:
    """Return the accept length of a chain. `measured` has the accept length for one or more lengths of the chain.

    For other lengths, assume that each draft token has the same chance of acceptance, if the one before was accepted.
    """
    if draft_tokens in measured:
        return measured[draft_tokens]
    nearest = min(measured, key=lambda tokens: abs(tokens - draft_tokens))
    low = 0.0
    high = 1.0
    for _ in range(_BISECTIONS):
        chance = (low + high) / 2
        if _chain_accept_length(chance, nearest) < measured[nearest]:
            low = chance
        else:
            high = chance
    return _chain_accept_length(low, draft_tokens)


def _chain_accept_length(chance: float, draft_tokens: int) -> float:
    return sum(chance**step for step in range(draft_tokens + 1))
