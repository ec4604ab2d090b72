"""The DFlash and DSpark draft as a torch module.

Its parameters are defined independently of the table in tensors.py, so that loading fails if the two disagree.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from eagle3_spec.algorithms.dflash.spec import BlockSpec
from eagle3_spec.errors import UsageError
from eagle3_spec.runtime.attention import GroupedAttention, Rotation, attend
from eagle3_spec.runtime.layers import MLP, Embedding, RMSNorm
from eagle3_spec.runtime.proposer import Embed, Proposer, StepLogits

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class EncodedContext:
    """The target's hidden states for the tokens before the blocks, after fc and hidden_norm. Every layer reads them."""

    states: Tensor
    positions: Tensor
    rotate: Rotation
    keys_and_values: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Each attention module's keys and values for these states. They are computed once, and reused for every block."""


class BlockAttention(GroupedAttention):
    """Attention whose queries come from the block, and whose keys and values come from the context and the block."""

    def forward(  # type: ignore[override]
        self, block: Tensor, context: EncodedContext, rotate: Rotation, visible: Tensor
    ) -> Tensor:
        if self not in context.keys_and_values:
            context.keys_and_values[self] = self.keys_and_values(context.states, context.rotate)
        parts = zip(context.keys_and_values[self], self.keys_and_values(block, rotate), strict=True)
        keys, values = (torch.cat(part, -2) for part in parts)
        output: Tensor = self.o_proj(attend(self.queries(block, rotate), keys, values, visible, self.scale))
        return output


class DecoderLayer(nn.Module):
    """A Qwen3 decoder layer. The context does not go through input_layernorm."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.self_attn = BlockAttention(spec, spec.hidden_size, spec.attention_bias)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = MLP(spec)

    def forward(self, block: Tensor, context: EncodedContext, rotate: Rotation, visible: Tensor) -> Tensor:
        block = block + self.self_attn(self.input_layernorm(block), context, rotate, visible)
        output: Tensor = block + self.mlp(self.post_attention_layernorm(block))
        return output


class MarkovHead(nn.Module):
    """DSpark's head that adds a bias to each row's logits. The bias depends on the token before the predicted one."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        rank = spec.markov_rank
        self.markov_w1 = Embedding(spec.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, spec.draft_vocab_size, bias=False)
        self.gate_proj = nn.Linear(spec.hidden_size + rank, rank) if spec.markov_head_type == "gated" else None
        self.joint_proj = nn.Linear(2 * rank + spec.hidden_size, 3 * rank) if spec.markov_head_type == "rnn" else None

    def step(self, hidden: Tensor, previous_ids: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return markov_w2's input for one row of each block, and the rnn head's state for the next row."""
        embedded: Tensor = self.markov_w1(previous_ids)
        if self.gate_proj is not None:
            return embedded * self.gate_proj(torch.cat([hidden, embedded], -1)).sigmoid(), None
        if self.joint_proj is None:
            return embedded, None
        state = torch.zeros_like(embedded) if state is None else state
        gate, candidate, output = self.joint_proj(torch.cat([state, embedded, hidden], -1)).chunk(3, -1)
        return output.tanh(), torch.lerp(candidate.tanh(), state, gate.sigmoid())

    def forward(self, hidden: Tensor, previous_ids: Tensor) -> Tensor:
        """Return markov_w2's input for every row, of the shape [blocks, rows, markov_rank]."""
        outputs = []
        state = None
        for row in range(hidden.shape[1]):
            output, state = self.step(hidden[:, row], previous_ids[:, row], state)
            outputs.append(output)
        return torch.stack(outputs, 1)


class ConfidenceHead(nn.Module):
    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self.proj = nn.Linear(spec.hidden_size + (spec.markov_rank if spec.confidence_head_with_markov else 0), 1)


class BlockDraft(Proposer):
    """A DFlash or DSpark draft. One forward pass gives the hidden states of a whole block."""

    spec: BlockSpec

    def __init__(self, spec: BlockSpec, stored: Collection[str]) -> None:
        super().__init__(spec, stored)
        self.fc = nn.Linear(spec.input_width, spec.hidden_size, bias=False)
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.layers = nn.ModuleList(DecoderLayer(spec) for _ in range(spec.num_hidden_layers))
        self.markov_head = MarkovHead(spec) if spec.markov_rank else None
        self.confidence_head = ConfidenceHead(spec) if spec.enable_confidence_head else None

    def forward(self, context_states: Tensor, block_embeddings: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """Return the block's hidden states after the final norm. `load_draft` describes the arguments."""
        context_rows = context_states.shape[1]
        rows = context_rows + block_embeddings.shape[1]
        positions = torch.arange(rows, device=context_states.device) if position_ids is None else position_ids
        if positions.shape[-1] != rows:
            raise UsageError(f"position_ids needs {rows} positions: those of the context, and then those of the block.")
        outputs = []
        for states, block, sequence in zip(
            context_states, block_embeddings, positions.expand(len(context_states), rows), strict=True
        ):
            context = self._encode(states[None], sequence[:context_rows], int(sequence.max()) + 1)
            outputs.append(self._run_blocks(context, block[None], sequence[None, context_rows:]))
        return torch.cat(outputs)

    def markov_logits(self, hidden: Tensor, previous_ids: Tensor, head: Tensor | None = None) -> Tensor:
        """Return the logits with the Markov head's bias. `previous_ids` has the token before each predicted token."""
        logits = self.logits(hidden, head)
        if self.markov_head is None:
            return logits
        return logits + self._markov_bias(self.markov_head(hidden, previous_ids))

    def confidence_logits(self, hidden: Tensor, previous_ids: Tensor) -> Tensor:
        """Return the confidence head's score for each row, before the sigmoid."""
        if self.confidence_head is None:
            raise UsageError("This draft has no confidence head.")
        if self.markov_head is not None and self.spec.confidence_head_with_markov:
            hidden = torch.cat([hidden, self.markov_head.markov_w1(previous_ids)], -1)
        scores: Tensor = self.confidence_head.proj(hidden)
        return scores[..., 0]

    def _markov_bias(self, markov_inputs: Tensor) -> Tensor:
        assert self.markov_head is not None
        bias: Tensor = self.markov_head.markov_w2(markov_inputs)
        return bias * self.spec.logit_scale

    def _rotation(self, positions: Tensor, length: int) -> Rotation:
        return Rotation(self.spec.rope, self.spec.rotary_width, positions, length, not self.spec.is_neox_style)

    def _encode(self, target_states: Tensor, positions: Tensor, length: int) -> EncodedContext:
        return EncodedContext(self.hidden_norm(self.fc(target_states)), positions, self._rotation(positions, length))

    def _run_blocks(self, context: EncodedContext, embeds: Tensor, positions: Tensor) -> Tensor:
        """Run several blocks of one sequence together. `positions` has the shape [blocks, rows].

        Each block attends to its own rows, and to the context before its anchor.
        """
        blocks, rows = positions.shape
        row_positions = positions.flatten()
        anchors = positions[:, 0].repeat_interleave(rows)[:, None]
        block_index = torch.arange(blocks, device=positions.device).repeat_interleave(rows)
        visible = torch.cat([context.positions < anchors, block_index[:, None] == block_index], 1)
        key_positions = torch.cat([context.positions, row_positions])
        distance = row_positions[:, None] - key_positions

        rotate = self._rotation(row_positions, context.rotate.length)
        hidden = embeds.flatten(0, 1)[None]
        for index, layer in enumerate(self.layers):
            mask = visible & (distance >= 0) if index in self.spec.causal_layers else visible
            if window := self.spec.windows.get(index):
                kind = self.spec.window_kind
                in_window = anchors - key_positions <= window if kind == "anchor" else distance.abs() < window
                mask = mask & (in_window if kind == "row" else in_window | (key_positions >= anchors))
            hidden = layer(hidden, context, rotate, mask)
        normed: Tensor = self.norm(hidden)
        return normed.view(blocks, rows, -1)

    def _draft_blocks(self, embed: Embed, context: EncodedContext, tokens: list[int], start: int, steps: int) -> Tensor:
        """Run a block for each of these anchor tokens, of which the first is at the position `start`.

        Return the hidden states of the rows that predict a token, of the shape [blocks, steps, hidden_size].
        """
        rows = self.spec.first_predicting_row + steps  # a server also makes the block only as long as it needs
        masks = embed([self.spec.mask_token_id or 0]).expand(len(tokens), rows - 1, -1)
        embeds = torch.cat([embed(tokens).transpose(0, 1), masks], 1)
        arange = partial(torch.arange, device=embeds.device)
        positions = arange(start, start + len(tokens))[:, None] + arange(rows)
        return self._run_blocks(context, embeds, positions)[:, self.spec.first_predicting_row :]

    def _encode_from_start(self, target_states: Tensor, steps: int) -> EncodedContext:
        length = target_states.shape[1]
        return self._encode(target_states, torch.arange(length, device=target_states.device), length + steps + 1)

    def propose(
        self, embed: Embed, tokens: list[int], target_states: Tensor, head: Tensor, steps: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        steps = min(steps, self.spec.default_draft_tokens)
        context = self._encode_from_start(target_states, steps)
        hidden = self._draft_blocks(embed, context, tokens[-1:], target_states.shape[1], steps)
        logits = self.logits(hidden, head)[0]
        previous_ids = [torch.tensor(tokens[-1:], device=hidden.device)]
        state = None
        for row in range(steps):
            if self.markov_head is not None:
                markov_inputs, state = self.markov_head.step(hidden[:, row], previous_ids[-1], state)
                logits[row] += self._markov_bias(markov_inputs)[0, : len(head)]  # a stand-in head has fewer rows
            previous_ids.append(self.target_ids(logits[row].argmax()[None]))
        outputs = hidden.flatten()
        if self.confidence_head is not None:
            outputs = torch.cat([outputs, self.confidence_logits(hidden, torch.stack(previous_ids[:-1], 1))[0]])
        yield logits.float(), outputs

    def propose_from_every_row(
        self, embed: Embed, tokens: list[int], target_states: Tensor, head: Tensor, steps: int, first_row: int
    ) -> Iterator[StepLogits]:
        context = self._encode_from_start(target_states, steps)
        at_once = max(_ROWS_AT_ONCE // (steps + 1), 1)
        starts = range(first_row + 1, len(tokens), at_once)
        hidden = torch.cat(
            [self._draft_blocks(embed, context, tokens[start : start + at_once], start, steps) for start in starts]
        )
        markov_inputs = None
        if self.markov_head is not None:
            # A chain that runs past the end gets the sequence's last token again.
            padded = torch.tensor(tokens[first_row + 1 :] + tokens[-1:] * (steps - 1), device=hidden.device)
            markov_inputs = self.markov_head(hidden, padded.unfold(0, steps, 1))

        def logits_of(step: int, chains: slice) -> Tensor:
            logits = self.logits(hidden[chains, step], head)
            return (
                logits if markov_inputs is None else logits + self._markov_bias(markov_inputs[chains, step])
            ).float()

        return (partial(logits_of, step) for step in range(steps))
