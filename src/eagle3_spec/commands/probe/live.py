"""Run the target with transformers: let it answer the prompts, and record a trace of each sequence."""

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
_BATCH_SIZE = 24
_BATCH_TOKENS = 8192
_ROWS_AT_ONCE = 256
_WORKING_BYTES = 2 * 2**30  # left free on the draft's device, in addition to the draft's weights
_TOKENIZER_FILE = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|.*\.(model|tiktoken)")
# This pattern leaves out the KV cache scales, because the target runs correctly without them.
_QUANTISATION_TENSOR = re.compile(
    r"(weight|input|pre_quant)_(global_)?(scale|zero_point|packed)|\.(scales?|qzeros|SCB)$"
)
_INSTALL_HINT = 'Install the probe extra: `pip install "transformers>=5.19" accelerate`.'


@contextmanager
def _loading(part: str) -> Iterator[Any]:
    """Yield transformers with its progress bars off. An error is reported as a failure to load the target's `part`."""
    try:
        import transformers
    except ImportError as error:
        raise MissingPackageError(f"The probe needs transformers ({error}). {_INSTALL_HINT}") from None
    logging: Any = transformers.utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (MemoryError, CannotCheckError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            message = "The target needs its own Python code to run. If you trust that code, pass --trust-remote-code."
            raise CannotCheckError(message) from None
        detail = clip(" ".join(str(error).split()), 300)
        raise CannotCheckError(f"transformers could not load the target's {part}: {detail}") from None
    finally:
        if had_bars:
            logging.enable_progress_bar()


def _placement(device: torch.device, draft_parameters: int | None) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that decide which devices hold the target."""
    if device.type == "cpu":
        return {}
    if draft_parameters is None:
        return {"device_map": {"": str(device)}}
    from accelerate.utils import get_max_memory  # type: ignore[import-untyped]

    free_bytes = get_max_memory()
    key = (device.index or 0) if device.type == "cuda" else device.type
    draft_bytes = 4 * draft_parameters  # the draft may run in float32
    free_bytes[key] = max(free_bytes[key] - draft_bytes - _WORKING_BYTES, 0)
    return {"device_map": "auto", "max_memory": free_bytes}


def _can_avoid_mmap(device: torch.device, nbytes: int) -> bool:
    """Return whether the target's files can be read into memory instead of being memory-mapped.

    Reading is safer, because the process crashes if a memory-mapped file is truncated.
    """
    if device.type == "cpu":
        return True
    from accelerate.utils import get_max_memory

    return bool(2 * nbytes < get_max_memory().get("cpu", 0))


def _copy_mapped_weights(model: nn.Module) -> None:
    """Copy the weights that are on the CPU, because they may be views of a memory-mapped file."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu:
            tensor.data = tensor.data.clone()


class LiveTarget:
    def __init__(
        self,
        target: Target,
        device: torch.device,
        draft_parameters: int | None,
        dtype: torch.dtype | None,
        trust_remote_code: bool,
    ) -> None:
        """Load the target. If `draft_parameters` is given, spread it over all GPUs and leave room for the draft."""
        location = target.location
        self.spec = target.spec
        self._name = location.hub.repo if location.hub else str(location.folder)
        self._has_tokenizer = any(map(_TOKENIZER_FILE.fullmatch, location.source.names))
        self._options = {"revision": location.source.revision, "trust_remote_code": trust_remote_code}
        if device.type != "cpu" and not find_spec("accelerate"):
            raise CannotCheckError(f"Placing the target on {device} needs accelerate. {_INSTALL_HINT}")
        avoids_mmap = _can_avoid_mmap(device, target.watch_weights())
        with _loading("weights") as transformers:
            placement = _placement(device, draft_parameters)
            config = transformers.AutoConfig.from_pretrained(self._name, **self._options)
            is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            model_class = transformers.AutoModelForCausalLM
            if is_multimodal:
                model_class = transformers.AutoModelForImageTextToText
            self.model, loading_info = model_class.from_pretrained(
                self._name,
                dtype=dtype or "auto",
                output_loading_info=True,
                disable_mmap=avoids_mmap,
                **placement,
                **self._options,
            )
        if not avoids_mmap or not all(name.endswith(".safetensors") for name in target.weight_files):
            _copy_mapped_weights(self.model)
        if scales := sorted(filter(_QUANTISATION_TENSOR.search, loading_info["unexpected_keys"])):
            raise CannotCheckError(
                "The target is quantised in a format that transformers does not support. transformers skips "
                f"{clip(scales[0])}, so the target's answers would be meaningless. Pass the unquantised target, or "
                "capture the hidden states with your engine and pass them with --hidden-states."
            )
        if missing := sorted(loading_info["missing_keys"]):
            raise CannotCheckError(
                f"The target is missing weights, such as {missing[0]}, so its answers would be meaningless. Pass a "
                "complete checkpoint as --target."
            )

    @cached_property
    def _tokenizer(self) -> Any:
        if not self._has_tokenizer:  # for some models, transformers would silently build an empty tokenizer
            raise CannotCheckError("The target has no tokenizer files. Add them, or use token_ids in --prompts.")
        with _loading("tokenizer") as transformers:
            return transformers.AutoTokenizer.from_pretrained(self._name, **self._options)

    def traces(self, prompts: list[Prompt], taps: Taps, draft_vocab: Tensor, progress: Progress) -> Iterator[Trace]:
        """Yield a trace for each prompt. The target first answers each question greedily."""
        done = 0
        for batch in self._batches(prompts):
            progress("Probing", done, len(prompts))
            for sequence in self._add_answers(batch):
                yield self._trace(sequence, taps, draft_vocab)
                done += 1
                progress("Probing", done, len(prompts))

    def _batches(self, prompts: list[Prompt]) -> Iterator[list[TokenSequence]]:
        """Tokenise the prompts, and yield them in batches. A question becomes a sequence without an answer."""
        batch: list[TokenSequence] = []
        for prompt in prompts:
            sequence = self._encode(prompt) if isinstance(prompt, Question) else prompt
            shortest_answer = 0 if sequence.has_answer else 1
            if len(sequence.token_ids) + shortest_answer > self.spec.context:
                raise UsageError(
                    f"A prompt has {len(sequence.token_ids):,} tokens, but the target's context length is "
                    f"{self.spec.context:,}. Shorten the prompt."
                )
            longest = max(len(member.token_ids) for member in (*batch, sequence)) + ANSWER_TOKENS
            is_full = len(batch) == _BATCH_SIZE or longest * (len(batch) + 1) > _BATCH_TOKENS
            # A prompt near the context length gets a shorter answer. It runs alone, so other answers stay full length.
            if batch and (is_full or longest > self.spec.context):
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
            raise CannotCheckError("The target's tokenizer does not match its vocabulary. Use token_ids in --prompts.")
        return TokenSequence(tokens, len(tokens))

    def _add_answers(self, batch: list[TokenSequence]) -> Iterator[TokenSequence]:
        """Yield each sequence of the batch. A sequence without an answer gets the target's answer."""
        questions = [sequence.token_ids for sequence in batch if not sequence.has_answer]
        answers = iter(self._generate(questions) if questions else ())
        for sequence in batch:
            answer = [] if sequence.has_answer else next(answers)
            yield TokenSequence(sequence.token_ids + answer, sequence.prompt_length)

    def _generate(self, questions: list[list[int]]) -> list[list[int]]:
        """Return the target's greedy answers, each up to and including its first end-of-sequence token."""
        longest = max(map(len, questions))
        device = self.model.device
        padded = torch.tensor([[0] * (longest - len(ids)) + ids for ids in questions], device=device)
        mask = torch.tensor([[0] * (longest - len(ids)) + [1] * len(ids) for ids in questions], device=device)
        eos_ids = self.model.generation_config.eos_token_id
        if not isinstance(eos_ids, list):
            eos_ids = [] if eos_ids is None else [eos_ids]
        # Drop the target's other generation settings, because a repetition penalty would change the greedy text.
        self.model.generation_config = type(self.model.generation_config)(eos_token_id=eos_ids or None, pad_token_id=0)
        length = min(ANSWER_TOKENS, self.spec.context - longest)
        output = self.model.generate(padded, attention_mask=mask, max_new_tokens=length, do_sample=False)
        answers = []
        for answer in output[:, longest:].tolist():
            stop = next((index + 1 for index, token in enumerate(answer) if token in eos_ids), None)
            answers.append(answer[:stop])
        return answers

    def _trace(self, sequence: TokenSequence, taps: Taps, draft_vocab: Tensor) -> Trace:
        tokens = torch.tensor(sequence.token_ids, device=self.model.device)
        answer_length = len(tokens) - sequence.prompt_length
        # logits_to_keep only saves memory, and a target's remote code may not accept it.
        can_skip_logits = "logits_to_keep" in signature(self.model.forward).parameters
        options = {"logits_to_keep": answer_length} if can_skip_logits else {}
        with self._record_last_layer() as last_layer:
            output = self.model(tokens[None], output_hidden_states=True, use_cache=False, **options)
        states = [*output.hidden_states[:-1], *last_layer]
        for state in states:
            if state.shape[2:] != (self.spec.hidden_size,):
                raise CannotCheckError(
                    f"The target's hidden state for one token has the shape {list(state.shape[2:])}, but the probe "
                    "needs one vector of hidden_size. Capture the states that your engine passes to the draft, and "
                    "pass them with --hidden-states."
                )
        logits = output.logits[0, -answer_length:]
        draft_vocab = draft_vocab.to(logits.device)
        return Trace(
            tokens=tokens,
            scored=torch.arange(len(tokens) - 1) >= sequence.prompt_length - 1,
            taps=torch.tensor(taps),
            states=torch.stack([states[tap][0].to(tokens.device) for tap in taps]),
            predictions=logits.argmax(-1),
            embeds=self.model.get_input_embeddings()(tokens),
            probabilities=torch.cat([rows.float().softmax(-1)[:, draft_vocab] for rows in logits.split(_ROWS_AT_ONCE)]),
        )

    @contextmanager
    def _record_last_layer(self) -> Iterator[list[Tensor]]:
        """Yield a list that receives the output of the last decoder layer.

        The engines capture that state before the final norm, but transformers returns it only after the norm.
        """
        recorded: list[Tensor] = []
        lists = (module for module in self.model.get_decoder().modules() if isinstance(module, nn.ModuleList))
        layers = next((module for module in lists if len(module) == self.spec.layers), None)
        if layers is None:
            raise CannotCheckError(f"The probe cannot find the {self.spec.layers} decoder layers in the loaded target.")
        hook = layers[-1].register_forward_hook(
            lambda _, __, out: recorded.append(out[0] if isinstance(out, tuple) else out)
        )
        try:
            yield recorded
        finally:
            hook.remove()
