"""What the probe needs from an engine's server: an answer to a prompt, with the server's counts for that answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, Literal

from eagle3_spec.commands.probe.prompts import Prompt
from eagle3_spec.commands.probe.server.client import Client
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.texts.records import Conversation

CHAT_PATH = "/v1/chat/completions"


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    answer_tokens: int
    rounds: int
    """The number of times that the target verified draft tokens."""
    accepted: int
    """The number of draft tokens that the target accepted."""
    accepted_by_step: list[int] | None
    """For each draft step, the number of rounds that accepted its token. None if the server does not report it."""


def by_step(histogram: list[int] | None) -> list[int] | None:
    """Convert a histogram, whose entry n counts the rounds that accepted exactly n tokens, to `accepted_by_step`."""
    return None if histogram is None else list(accumulate(map(int, reversed(histogram[1:]))))[::-1]


class EngineServer(ABC):
    title: ClassVar[str]

    def __init__(self, client: Client, model: str, temperature: float) -> None:
        self.client = client
        self.model = model
        self.temperature = temperature
        self.notes: list[str] = []
        self.counted_from: Literal["replies", "metrics"] = "replies"
        self.algorithm: str | None = None
        self.draft_steps: int | None = None
        self.topk = 1
        self.tree_tokens: int | None = None

    @abstractmethod
    def answer(self, prompt: Prompt) -> Answer: ...

    def speculation_is_off(self, evidence: str) -> CannotCheckError:
        return CannotCheckError(
            f"Speculative decoding is off on {self.client.url}: {evidence}. Start the server with the command that "
            "`eagle3-spec launch` prints."
        )

    def _sampling(self) -> dict[str, Any]:
        # Both engines take a repetition penalty from the target's generation_config.json. The local probe does not.
        return {"temperature": self.temperature, "repetition_penalty": 1.0}

    def _chat(self, conversation: Conversation) -> dict[str, Any]:
        """Return the part of a request that says which prompt to build."""
        optional = {"tools": conversation.tools, "chat_template_kwargs": conversation.template_options}
        return {"model": self.model, "messages": conversation.messages} | {k: v for k, v in optional.items() if v}
