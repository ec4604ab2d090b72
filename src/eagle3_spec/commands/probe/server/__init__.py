"""`probe --server`: send prompts to a running vLLM or SGLang server, and report the accept length that it counts."""

import os
from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING

from eagle3_spec.commands.arguments import check_range
from eagle3_spec.commands.probe.groups import (
    SequenceCounts,
    by_context,
    category_groups,
    context_ranges,
    group_notes,
    mean_prompt_tokens,
)
from eagle3_spec.commands.probe.prompts import Prompt, Prompts, read_prompts
from eagle3_spec.commands.probe.server.base import Answer, EngineServer
from eagle3_spec.commands.probe.server.client import KEY_VARIABLE, Client, Rejected
from eagle3_spec.commands.probe.server.sglang import SGLangServer, Tokenise, read_server_info
from eagle3_spec.commands.probe.server.vllm import VLLMServer, read_counters
from eagle3_spec.commands.probe.statistics import Tally, pooled_mean
from eagle3_spec.engines import engine_key, without_version
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.io.locate import SourceLike, locate
from eagle3_spec.io.sources.base import Progress, no_progress
from eagle3_spec.report.probe import MIN_AGREEMENT, ProbeReport, Server, Step, first_step_agreement
from eagle3_spec.texts.chat import TemplateFailure, render_prompt
from eagle3_spec.texts.records import Conversation
from eagle3_spec.wording import clip, count, encodable, listing, printable

if TYPE_CHECKING:
    from eagle3_spec.texts.tokenizer import TargetTokenizer

_ENGINES = ("vllm", "sglang")
_MAX_ACCEPT_LENGTH = 100
_MAX_TEMPERATURE = 2
# If a larger fraction of the tokens was generated outside the draft-and-verify rounds, the report has a note.
_MAX_UNDRAFTED = 0.05


def probe_server(
    url: str,
    *,
    prompts: SourceLike | None = None,
    min_accept_length: float | None = None,
    max_new_tokens: int | None = None,
    sample: int | None = None,
    temperature: float = 0,
    engine: str | None = None,
    target: SourceLike | None = None,
    api_key: str | None = None,
    progress: Progress | None = None,
) -> ProbeReport:
    """Send prompts to a running vLLM or SGLang server, one at a time, and report the accept length that it counts.

    This needs neither torch nor any model file.

    Args:
        url: The server, such as `http://localhost:8000`. Requests go only to this address.
        prompts: A file of prompts, as for `probe_checkpoint`. The server writes its own answers.
        min_accept_length: The report's `ok` is false if the accept length is below this value. It is always false if
            the draft predicts almost nothing.
        max_new_tokens: The longest answer to generate. The default is a record's max_tokens, or else 80.
        sample: Use this many records, chosen at random from `prompts`.
        temperature: The sampling temperature. The default is greedy decoding, as in `probe_checkpoint`.
        engine: `vllm` or `sglang`. By default, the server is asked.
        target: The model to use, if the server lists several. SGLang 0.5.11 and earlier also need this argument,
            because the probe must then read the target's tokenizer from this folder or Hub repository.
        api_key: The server's API key. The default is the environment variable `EAGLE3_SPEC_API_KEY`.
        progress: A function that is called with the task's name, the work done and the total work.

    Raises:
        CannotCheckError: The server cannot be reached, its speculative decoding is off, or other traffic disturbs its
            counters.
        UsageError: An argument or the file of prompts is invalid.
    """
    check_range("The minimum accept length", min_accept_length, 1, _MAX_ACCEPT_LENGTH)
    check_range("The temperature", temperature, 0, _MAX_TEMPERATURE)
    engine = None if engine is None else without_version(engine_key(engine))
    if engine not in (None, *_ENGINES):
        raise UsageError(f"The probe can measure only a vLLM or SGLang server, not {engine}.")
    client = Client(url, os.environ.get(KEY_VARIABLE) if api_key is None else api_key)
    parsed = read_prompts(prompts, None, max_new_tokens, regenerate=True, sample=sample)
    server = _connect(client, engine, target, temperature)
    answers = list(_ask(server, parsed, progress or no_progress))
    if not any(answer.rounds for _, answer in answers):
        if any(answer.answer_tokens > 1 for _, answer in answers):
            raise server.speculation_is_off("it verified no draft tokens for any of the answers")
        raise UsageError("No answer is longer than one token, so the draft was not used. Allow longer answers.")
    return _report(server, parsed, answers, min_accept_length)


def _connect(client: Client, engine: str | None, target: SourceLike | None, temperature: float) -> EngineServer:
    with client.reading_reply("/v1/models"):
        models = {str(model["id"]): model for model in client.request("/v1/models")["data"]}
        model = str(target) if str(target) in models else list(models)[0]  # noqa: RUF015 (this raises an IndexError)
        owner = str(models[model].get("owned_by")).lower()
    if engine and owner in _ENGINES and engine != owner:
        raise UsageError(f"{client.url} says that it is {owner}, not {engine}. Check the URL, or remove --engine.")
    engine = engine or owner
    server: EngineServer
    if engine == "sglang" or (engine != "vllm" and read_server_info(client)):
        server = SGLangServer(client, model, temperature, None if target is None else _local_tokeniser(target))
    elif engine == "vllm" or read_counters(client):
        server = VLLMServer(client, model, temperature)
    else:
        raise CannotCheckError(
            f"{client.url} does not identify itself as vLLM or SGLang. Give the URL of the engine itself, or name the "
            "engine with --engine."
        )
    if model != str(target) and (target is not None or len(models) > 1):
        listed = client.redact(listing(models))
        server.notes.append(f"The probe used the server's first model, because --target names none of these: {listed}.")
    return server


def _local_tokeniser(target: SourceLike) -> Tokenise:
    """Return a function that builds a prompt's tokens. It reads the target's files only when it is first called."""

    @cache
    def tokenizer() -> "TargetTokenizer":
        from eagle3_spec.texts.tokenizer import TargetTokenizer

        return TargetTokenizer(locate(target, is_draft=False))

    def tokenise(conversation: Conversation) -> list[int]:
        try:
            return tokenizer().encode([encodable(render_prompt(tokenizer().chat_template, conversation))])[0]
        except TemplateFailure as error:
            raise Rejected(
                printable(f"The target's chat template rejects the messages ({clip(str(error))}).")
            ) from None

    return tokenise


def _ask(server: EngineServer, prompts: Prompts, progress: Progress) -> Iterator[tuple[Prompt, Answer]]:
    waiting = deque(prompts.items)
    total = prompts.answer_count
    for done in range(total):
        progress("Probing", done, total)
        prompt = waiting.popleft()
        try:
            answer = server.answer(prompt)
        except Rejected as error:
            raise CannotCheckError(str(prompts.file.error(f", {prompt.record.place}: {error}"))) from None
        waiting.extend(filter(None, [prompt.follow_up(answer.text)]))
        yield prompt, answer
    progress("Probing", total, total)


def _report(
    server: EngineServer, prompts: Prompts, results: list[tuple[Prompt, Answer]], min_accept_length: float | None
) -> ProbeReport:
    answers = [answer for _, answer in results]
    sequences = []
    for prompt, answer in results:
        rounds = Tally(answer.rounds, answer.rounds + answer.accepted)
        context = answer.prompt_tokens + answer.answer_tokens // 2
        by_length = by_context([(context, rounds)])
        sequences.append(SequenceCounts(prompt.record.category, answer.prompt_tokens, rounds, by_length))
    accept_length = pooled_mean([sequence.rounds for sequence in sequences])
    steps = _steps(answers)
    agreement = first_step_agreement(steps, accept_length.mean)
    groups = category_groups(sequences)
    contexts = context_ranges(sequences)
    return ProbeReport(
        source=server.client.url,
        target=server.client.redact(server.model),
        algorithm=server.algorithm,
        engine=server.title,
        ok=accept_length.mean >= (min_accept_length or 0) and agreement >= MIN_AGREEMENT,
        min_accept_length=min_accept_length,
        device="",
        dtype="",
        taps=[],
        sequences=len(sequences),
        steps=steps,
        accept_length=accept_length.mean,
        accept_length_interval=accept_length.interval(1),
        accept_rows=accept_length.count,
        rounds=accept_length.count,
        accepted=sum(answer.accepted for answer in answers),
        mean_prompt_tokens=mean_prompt_tokens(sequences),
        groups=groups,
        contexts=contexts,
        server=Server(
            counted_from=server.counted_from,
            temperature=server.temperature,
            draft_steps=server.draft_steps,
            topk=server.topk,
            tree_tokens=server.tree_tokens,
        ),
        notes=[*prompts.notes, *server.notes, *_notes(prompts, answers), *group_notes(groups, contexts)],
    )


def _steps(answers: list[Answer]) -> list[Step]:
    """Return each draft step's acceptance, in the rounds that reached that step. Empty if the server does not say."""
    if any(answer.accepted_by_step is None for answer in answers):
        return []
    reached = [answer.rounds for answer in answers]
    by_step = list(zip_longest(*(answer.accepted_by_step or [] for answer in answers), fillvalue=0))
    steps = []
    for accepted in by_step or [(0,) * len(answers)]:
        top1 = pooled_mean([Tally(*pair) for pair in zip(reached, accepted, strict=True)])
        if top1.count:
            interval = top1.interval(0, 1)
            steps.append(
                Step(rows=top1.count, top1=top1.mean, top1_interval=interval, overlap=None, overlap_interval=None)
            )
        reached = list(accepted)
    return steps


def _notes(prompts: Prompts, answers: list[Answer]) -> Iterator[str]:
    if prompts.has_logged_answers:
        yield "The server wrote its own answer to each conversation's last prompt. The logged answers were not scored."
    tokens = sum(answer.answer_tokens for answer in answers)
    undrafted = sum(max(answer.answer_tokens - 1 - answer.rounds - answer.accepted, 0) for answer in answers)
    if undrafted > _MAX_UNDRAFTED * tokens:
        yield (
            f"The server generated {undrafted:,} of {count(tokens, 'token')} without using the draft, and the accept "
            "length does not count those. An engine may stop drafting for long contexts or large batches."
        )
