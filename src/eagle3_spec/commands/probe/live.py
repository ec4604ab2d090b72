"""Traces from a target that transformers runs here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from eagle3_spec.caching import cached_property
from eagle3_spec.checkpoint.target import Target
from eagle3_spec.commands.probe.prompts import Prompt, Question, TokenSequence
from eagle3_spec.commands.probe.trace import Trace
from eagle3_spec.errors import CannotCheckError, MissingPackageError, UsageError
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.spec.draft import Taps
from eagle3_spec.wording import clip

ANSWER_TOKENS = 80
_BATCH = 24
_BATCH_TOKENS = 8192
_ROWS_AT_ONCE = 256
_WORKING_BYTES = 2 * 2**30
_TOKENIZER_FILE = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|.*\.(model|tiktoken)")
# The scales of the key/value cache are not among these, since the target runs rightly without them.
_QUANTISATION_TENSOR = re.compile(
    r"(weight|input|pre_quant)_(global_)?(scale|zero_point|packed)|\.(scales?|qzeros|SCB)$"
)
_EXTRA = 'Install the probe extra: `pip install "transformers>=5.19" accelerate`.'


@contextmanager
def _loading(what: str) -> Iterator[Any]:
    """Yield transformers, without its own progress bars, and turn its many errors into ours."""
    try:
        import transformers
    except ImportError as error:
        raise MissingPackageError(f"The probe needs transformers ({error}). {_EXTRA}") from None
    logging: Any = transformers.utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (MemoryError, CannotCheckError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            message = "The target needs its own code to run. If you trust it, pass --trust-remote-code."
            raise CannotCheckError(message) from None
        detail = clip(" ".join(str(error).split()), 300)
        raise CannotCheckError(f"transformers could not load the target's {what}: {detail}") from None
    finally:
        if had_bars:
            logging.enable_progress_bar()


def _placement(device: torch.device, draft_parameters: int | None) -> dict[str, Any]:
    if device.type == "cpu":
        return {}
    if draft_parameters is None:
        return {"device_map": {"": str(device)}}
    from accelerate.utils import get_max_memory  # type: ignore[import-untyped]

    free, key = get_max_memory(), (device.index or 0) if device.type == "cuda" else device.type
    free[key] = max(free[key] - 4 * draft_parameters - _WORKING_BYTES, 0)  # the draft may run in float32
    return {"device_map": "auto", "max_memory": free}


def _can_read_whole(device: torch.device, nbytes: int) -> bool:
    """Whether the target's files can be read into memory. If a mapped file is cut short, the process is killed."""
    if device.type == "cpu":
        return True
    from accelerate.utils import get_max_memory

    return bool(2 * nbytes < get_max_memory().get("cpu", 0))


def _copy_mapped_weights(model: nn.Module) -> None:
    """Give the weights that stay on the CPU memory of their own, since they may be views of a mapped file."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu:
            tensor.data = tensor.data.clone()


class LiveTarget:
    def __init__(
        self, target: Target, device: torch.device, draft_parameters: int | None, dtype: torch.dtype | None, trust: bool
    ) -> None:
        """Given `draft_parameters`, a large target is split over every GPU, and leaves room for the draft."""
        location, self.spec = target.location, target.spec
        self._name = location.hub.repo if location.hub else str(location.folder)
        self._has_tokenizer = any(map(_TOKENIZER_FILE.fullmatch, location.source.names))
        self._options = {"revision": location.source.revision, "trust_remote_code": trust}
        if device.type != "cpu" and not find_spec("accelerate"):
            raise CannotCheckError(f"Placing the target on {device} needs accelerate. {_EXTRA}")
        reads_whole = _can_read_whole(device, target.watch_weights())
        with _loading("weights") as transformers:
            placement = _placement(device, draft_parameters)
            config = transformers.AutoConfig.from_pretrained(self._name, **self._options)
            is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            kind = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
            self.model, loading = kind.from_pretrained(
                self._name,
                dtype=dtype or "auto",
                output_loading_info=True,
                disable_mmap=reads_whole,
                **placement,
                **self._options,
            )
        if not reads_whole or not all(name.endswith(".safetensors") for name in target.weight_files):
            _copy_mapped_weights(self.model)
        if scales := sorted(filter(_QUANTISATION_TENSOR.search, loading["unexpected_keys"])):
            raise CannotCheckError(
                "The target is quantised in a format that transformers does not load. It leaves out "
                f"{clip(scales[0])}, so the target's answers would be noise. Give the unquantised target, or capture "
                "the states with your engine and give --hidden-states."
            )
        if missing := sorted(loading["missing_keys"]):
            raise CannotCheckError(f"The target lacks weights, such as {missing[0]}, so its answers would be noise.")

    @cached_property
    def _tokenizer(self) -> Any:
        if not self._has_tokenizer:  # for some models, transformers would make up an empty one
            raise CannotCheckError("The target has no tokenizer files. Add them, or give --prompts as token_ids.")
        with _loading("tokenizer") as transformers:
            return transformers.AutoTokenizer.from_pretrained(self._name, **self._options)

    def traces(self, prompts: list[Prompt], taps: Taps, draft_tokens: Tensor, progress: Progress) -> Iterator[Trace]:
        done = 0
        for batch in self._batches(prompts):
            progress("Probing", done, len(prompts))
            for sequence in self._finish(batch):
                yield self._trace(sequence, taps, draft_tokens)
                done += 1
                progress("Probing", done, len(prompts))

    def _batches(self, prompts: list[Prompt]) -> Iterator[list[TokenSequence]]:
        """A question becomes a sequence that has no answer yet."""
        batch: list[TokenSequence] = []
        for prompt in prompts:
            sequence = self._encode(prompt) if isinstance(prompt, Question) else prompt
            shortest_answer = 1 if isinstance(prompt, Question) else 0
            if len(sequence.token_ids) + shortest_answer > self.spec.context:
                sizes = f"{len(sequence.token_ids):,} tokens, and the target's context is {self.spec.context:,}"
                raise UsageError(f"A prompt has {sizes}. Shorten it.")
            longest = max(len(item.token_ids) for item in (*batch, sequence)) + ANSWER_TOKENS
            # Near the context's end an answer must be shorter, which must not shorten the others.
            full = len(batch) == _BATCH or longest * (len(batch) + 1) > _BATCH_TOKENS or longest > self.spec.context
            if batch and full:
                yield batch
                batch = []
            batch.append(sequence)
        yield batch

    def _encode(self, question: Question) -> TokenSequence:
        tokenizer = self._tokenizer
        with _loading("chat template"):
            if tokenizer.chat_template:
                tokens = tokenizer.apply_chat_template(question.messages, add_generation_prompt=True)["input_ids"]
            else:
                tokens = tokenizer("\n".join(message["content"] for message in question.messages))["input_ids"]
        if not tokens or max(tokens) >= self.spec.vocab_size:
            raise CannotCheckError("The target has no tokenizer that fits it. Give --prompts as token_ids.")
        return TokenSequence(tokens, len(tokens))

    def _finish(self, batch: list[TokenSequence]) -> list[TokenSequence]:
        questions = [item.token_ids for item in batch if len(item.token_ids) == item.prompt_length]
        answers = iter(self._answer(questions) if questions else ())
        return [
            item
            if len(item.token_ids) > item.prompt_length
            else TokenSequence(item.token_ids + next(answers), item.prompt_length)
            for item in batch
        ]

    def _answer(self, questions: list[list[int]]) -> list[list[int]]:
        width, device = max(map(len, questions)), self.model.device
        ids = torch.tensor([[0] * (width - len(item)) + item for item in questions], device=device)
        mask = torch.tensor([[0] * (width - len(item)) + [1] * len(item) for item in questions], device=device)
        ends = self.model.generation_config.eos_token_id
        ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
        # Only the end tokens are kept of the target's own settings: any penalty would make the text not greedy.
        self.model.generation_config = type(self.model.generation_config)(eos_token_id=ends or None, pad_token_id=0)
        length = min(ANSWER_TOKENS, self.spec.context - width)
        output = self.model.generate(ids, attention_mask=mask, max_new_tokens=length, do_sample=False)
        answers = output[:, width:].tolist()
        stops = [next((at + 1 for at, token in enumerate(answer) if token in ends), None) for answer in answers]
        return [answer[:stop] for answer, stop in zip(answers, stops, strict=True)]

    def _trace(self, sequence: TokenSequence, taps: Taps, draft_tokens: Tensor) -> Trace:
        tokens = torch.tensor(sequence.token_ids, device=self.model.device)
        answered = len(tokens) - sequence.prompt_length
        # A target's own code may not know this argument, which only saves memory.
        saving = {"logits_to_keep": answered} if "logits_to_keep" in signature(self.model.forward).parameters else {}
        with self._last_state() as last:
            output = self.model(tokens[None], output_hidden_states=True, use_cache=False, **saving)
        states = [*output.hidden_states[:-1], *last]
        if odd := [list(state.shape[2:]) for state in states if state.shape[2:] != (self.spec.hidden_size,)]:
            cause = f"The target's state for a token has the shape {odd[0]}, and not one vector of hidden_size"
            raise CannotCheckError(f"{cause}. Capture what the engine passes to the draft, and give --hidden-states.")
        logits = output.logits[0, -answered:]
        kept = draft_tokens.to(logits.device)
        return Trace(
            tokens=tokens,
            scored=torch.arange(len(tokens) - 1) >= sequence.prompt_length - 1,
            taps=torch.tensor(taps),
            states=torch.stack([states[tap][0].to(tokens.device) for tap in taps]),
            choices=logits.argmax(-1),
            embeds=self.model.get_input_embeddings()(tokens),
            probabilities=torch.cat([rows.float().softmax(-1)[:, kept] for rows in logits.split(_ROWS_AT_ONCE)]),
        )

    @contextmanager
    def _last_state(self) -> Iterator[list[Tensor]]:
        """transformers gives the last state after the final norm, but the engines capture it before."""
        caught: list[Tensor] = []
        lists = (module for module in self.model.get_decoder().modules() if isinstance(module, nn.ModuleList))
        layers = next((module for module in lists if len(module) == self.spec.layers), None)
        if layers is None:
            raise CannotCheckError(f"The target's {self.spec.layers} decoder layers were not found in its model.")
        hook = layers[-1].register_forward_hook(
            lambda _, __, out: caught.append(out[0] if isinstance(out, tuple) else out)
        )
        try:
            yield caught
        finally:
            hook.remove()
