"""Read the accept length from an SGLang server.

SGLang reports each request's own counts in `meta_info`, so other traffic does not disturb them. /generate always
returns that object, but needs token ids or finished text. The chat endpoint returns it only in newer releases.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from eagle3_spec.commands.probe.prompts import Prompt
from eagle3_spec.commands.probe.server.base import CHAT_PATH, Answer, EngineServer, by_step
from eagle3_spec.commands.probe.server.client import Client, Rejected
from eagle3_spec.engines.sglang import BLOCK_SIZE_FLAGS
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.texts.records import Conversation
from eagle3_spec.wording import show

# Releases have used these names for the number of accepted draft tokens, and for its histogram.
_ACCEPTED_KEYS = ("spec_num_correct_drafts", "spec_accepted_drafts", "spec_accept_token_num")
_HISTOGRAM_KEYS = ("spec_correct_drafts_histogram", "spec_accept_histogram")

Tokenise = Callable[[Conversation], list[int]]


def read_server_info(client: Client) -> dict[str, Any]:
    """Return SGLang's settings, or an empty dict if the server does not give them."""
    for path in ("/server_info", "/get_server_info"):
        with suppress(Rejected):
            info = client.request(path)
            if isinstance(info, dict) and "speculative_algorithm" in info:
                return info
    return {}


class SGLangServer(EngineServer):
    title = "SGLang"

    def __init__(self, client: Client, model: str, temperature: float, tokenise: Tokenise | None) -> None:
        """`tokenise` builds a prompt on this machine, for a release that cannot build it."""
        super().__init__(client, model, temperature)
        self._tokenise = tokenise
        self._chat_has_counts = True
        if not (info := read_server_info(client)):
            return
        with client.reading_reply("/server_info"):
            if not (algorithm := info["speculative_algorithm"]):
                raise self.speculation_is_off("its speculative_algorithm is not set")
            is_block = algorithm.lower() in BLOCK_SIZE_FLAGS
            if is_block:
                self.algorithm = algorithm.lower()
            elif algorithm.upper().startswith("EAGLE3"):
                self.algorithm = "eagle3"
            else:
                shown = client.redact(show(algorithm))
                self.notes.append(f"The server's speculative_algorithm is {shown}, not EAGLE3, DFLASH or DSPARK.")
            self.draft_steps = int(info.get("speculative_num_steps") or 0) or None
            if is_block:  # one step drafts the whole block
                self.draft_steps = int(info.get("speculative_num_draft_tokens") or 1) - 1 or None
            self.topk = int(info.get("speculative_eagle_topk") or 1)
            if self.topk > 1:
                self.tree_tokens = int(info["speculative_num_draft_tokens"])

    def answer(self, prompt: Prompt) -> Answer:
        record = prompt.record
        if not isinstance(record, Conversation):
            return self._generate(record.token_ids[: record.prompt_length], prompt)
        if self._chat_has_counts:
            options = self._sampling() | {"max_tokens": prompt.max_tokens, "return_meta_info": True}
            reply = self.client.request(CHAT_PATH, self._chat(record) | options)
            with self.client.reading_reply(CHAT_PATH):
                choice = reply["choices"][0]
                if choice.get("meta_info"):
                    return _answer(choice["message"].get("content"), choice["meta_info"])
            self._chat_has_counts = False
        return self._generate(self._prompt_ids(record), prompt)

    def _prompt_ids(self, conversation: Conversation) -> list[int]:
        if self._tokenise:
            return self._tokenise(conversation)
        try:
            with self.client.reading_reply("/tokenize"):
                return list(self.client.request("/tokenize", self._chat(conversation))["tokens"])
        except Rejected:
            raise CannotCheckError(
                "This SGLang release reports its counts only for a prompt that is already tokenised. Add --target, so "
                "that the probe can read the target's tokenizer and chat template, or upgrade SGLang."
            ) from None

    def _generate(self, token_ids: list[int], prompt: Prompt) -> Answer:
        sampling = self._sampling() | {"max_new_tokens": prompt.max_tokens}
        reply = self.client.request("/generate", {"input_ids": token_ids, "sampling_params": sampling})
        with self.client.reading_reply("/generate"):
            return _answer(reply.get("text"), reply["meta_info"])


def _answer(text: str | None, counts: dict[str, Any]) -> Answer:
    answer_tokens = int(counts["completion_tokens"])
    rounds = int(counts.get("spec_verify_ct") or 0)
    # The oldest releases do not report the accepted tokens, but completion_tokens = 1 (prefill) + rounds + accepted.
    # SGLang's own spec_accept_length includes the prefill's token, and so is a little too high.
    remaining_tokens = max(answer_tokens - 1 - rounds, 0) if rounds else 0
    accepted = next((int(counts[key]) for key in _ACCEPTED_KEYS if key in counts), remaining_tokens)
    histogram: list[int] | None = next(
        (counts[key] for key in _HISTOGRAM_KEYS if key in counts), None if rounds else []
    )
    return Answer(str(text or ""), int(counts["prompt_tokens"]), answer_tokens, rounds, accepted, by_step(histogram))
