"""The `vocab` command: measure how much of a text a draft vocabulary covers, and choose a vocabulary for training."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.checkpoint.target import Target, open_target
from eagle3_spec.commands.arguments import as_list, check_positive, check_range
from eagle3_spec.commands.vocab.choice import Integers, coverage_by_size, ranked_tokens, total_occurrences
from eagle3_spec.commands.vocab.counting import Counts, Mask, TokenCounter
from eagle3_spec.commands.vocab.map_files import map_paths, write_map
from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import CONFIG, Location, SourceLike, locate
from eagle3_spec.io.sources.base import Progress, no_progress
from eagle3_spec.report.vocab import MissingToken, SizeCoverage, TextCoverage, VocabReport
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import check
from eagle3_spec.rules.selection import ignored_rules
from eagle3_spec.spec.settings import DRAFT_TOKENS
from eagle3_spec.texts.files import TextFile
from eagle3_spec.texts.scripts import count_scripts
from eagle3_spec.texts.tokenizer import TargetTokenizer

DEFAULT_SIZE = 32_000
_CHART_SIZES = (1000, 2000, 4000, 8000, 16_000, DEFAULT_SIZE, 48_000, 64_000, 96_000, 128_000)
_MISSING_TOKENS = 10


def vocab_coverage(
    source: SourceLike | None = None,
    target: SourceLike | None = None,
    *,
    texts: SourceLike | Iterable[SourceLike] = (),
    sizes: int | Iterable[int] = (),
    output: SourceLike | None = None,
    draft_tokens: int | None = None,
    min_coverage: float | None = None,
    ignore: Iterable[str] = (),
    progress: Progress | None = None,
) -> VocabReport:
    """Measure how many of a text's tokens a draft vocabulary contains, without torch or the target's weights.

    Args:
        source: A trained draft, whose vocabulary is measured. Without it, a vocabulary is chosen from the text. A
            config file without weights gives only the size of that vocabulary.
        target: The target's folder or Hub repository. This argument is required. Only the target's config and
            tokenizer files are read.
        texts: Files of chat logs or plain text. In a chat log, only the answers are counted.
        sizes: The vocabulary sizes to compare. The default is the draft's size, or else 32,000.
        output: Write the chosen vocabulary's d2t and t2d to this new file for SpecForge, and to two .npy files next to
            it for speculators.
        draft_tokens: The number of tokens drafted in each round, for the highest possible accept length.
        min_coverage: The report's `ok` is false if the coverage of any file or category is below this fraction.
        ignore: The rules or rule families whose findings are ignored, as in `validate_checkpoint`.
        progress: A function that is called with the task's name, the work done and the total work.

    Raises:
        UsageError: An argument or a text file is invalid, or the target has no tokenizer.
        InvalidCheckpointError: The draft has an error at depth `structure`, or does not match the target.
        CannotCheckError: The tokenizer cannot be read, or the output cannot be written.
    """
    texts = as_list(texts)
    sizes = as_list(sizes)
    _check_arguments(source, texts, sizes, output, min_coverage)
    check_positive("draft_tokens", draft_tokens)
    if target is None:
        raise UsageError("Give the target, because its tokenizer is needed.")
    paths = {} if output is None else map_paths(Path(output))
    location, opened_target = _open_target(target)
    draft = None if source is None else _checked_draft(source, opened_target, ignore)
    own_tokens = draft.vocabulary if draft and not draft.location.is_config_only else None
    if own_tokens is None and not texts:
        raise UsageError("A config file has no vocabulary map. Give the trained draft, or add --text.")
    tokenizer = TargetTokenizer(location)
    vocab_size, notes = _vocab_size(opened_target, draft, tokenizer)
    notes += tokenizer.notes
    always_kept = sorted(token for token in tokenizer.special_and_byte_tokens if token < vocab_size)
    usual_size = draft.from_weights.draft_vocab_size if draft else min(DEFAULT_SIZE, vocab_size)
    chosen_size = max(sizes, default=usual_size)
    if own_tokens is None or sizes or paths:
        _check_sizes(sizes or [usual_size], len(always_kept), vocab_size)

    draft_tokens = draft_tokens or (draft.default_draft_tokens if draft else DRAFT_TOKENS)
    in_draft = None if own_tokens is None else np.isin(np.arange(vocab_size), own_tokens)
    counter = TokenCounter(tokenizer, vocab_size, in_draft, draft_tokens, may_pool=min_coverage is None)
    files = [TextFile(text, vocab_size) for text in dict.fromkeys(texts)]
    chart = []
    measured_tokens = own_tokens or []
    if texts:
        counter.count(files, progress or no_progress)
        notes += counter.notes()
        chart_sizes = _chart_sizes(sizes, chosen_size, len(always_kept), vocab_size)
        chart = coverage_by_size(counter.groups, chart_sizes, always_kept)
        occurrences = total_occurrences(counter.groups)
        chosen = ranked_tokens(occurrences, always_kept)[:chosen_size]
        if paths:
            notes += _note_on_size(chosen_size, usual_size) if draft else []
            write_map(paths, chosen, vocab_size)
        if own_tokens is None or paths:
            notes += _notes_on_choice(occurrences, chosen, always_kept, has_trained_draft=own_tokens is not None)
        measured_tokens = own_tokens or chosen.tolist()

    by_text, total = _coverage(counter.groups, in_draft, tokenizer, [row for row in chart if row.size == chosen_size])
    return VocabReport(
        source=draft.location.label if draft else None,
        target=location.label,
        ok=all(text.coverage >= (min_coverage or 0) for text in by_text.values()),
        min_coverage=min_coverage,
        trained=own_tokens is not None,
        vocab_size=vocab_size,
        draft_vocab_size=len(measured_tokens),
        draft_tokens=draft_tokens,
        files=[file.label for file in files],
        texts=by_text,
        total=total,
        sizes=chart,
        scripts=count_scripts(tokenizer, measured_tokens),
        written={name: os.fsdecode(path) for name, path in paths.items()},
        notes=notes,
    )


def _check_arguments(
    source: SourceLike | None, texts: Sequence[object], sizes: list[int], output: object, min_coverage: float | None
) -> None:
    for size in sizes:
        check_positive("A size", size)
    check_range("The minimum coverage", min_coverage, 0, 1)
    if not texts and source is None:
        raise UsageError("Give a trained draft, or the text to choose a vocabulary from with --text, or both.")
    if not texts and (sizes or output is not None or min_coverage is not None):
        raise UsageError("--size, --output and --min-coverage need some text. Add --text.")
    if output is not None and len(set(sizes)) > 1:
        raise UsageError("--output writes one vocabulary map, so give only one --size.")


def _open_target(target: SourceLike) -> tuple[Location, Target | None]:
    """Return the target's files, and the target itself unless those are only a tokenizer."""
    location = locate(target, is_draft=False)
    names = location.source.names
    if location.config_name.startswith("tokenizer"):  # the user named a tokenizer file, and means its folder
        return location, open_target(Path(location.label).parent) if CONFIG in names and location.folder else None
    return location, open_target(target) if location.config_name in names else None


def _checked_draft(source: SourceLike, target: Target | None, ignore: Iterable[str]) -> Checkpoint:
    location = locate(source)
    validated = check(
        location, Options(location.header_depth, target, report_verdicts=False, ignore=ignored_rules(ignore))
    )
    validated.report.raise_for_errors()
    return validated.draft


def _vocab_size(target: Target | None, draft: Checkpoint | None, tokenizer: TargetTokenizer) -> tuple[int, list[str]]:
    """Return the length that t2d must have, and a note if that is uncertain."""
    if target:
        return target.spec.vocab_size, []
    if draft:
        return draft.from_weights.vocab_size, [
            "The target has no config.json, so the draft was not checked against it."
        ]
    note = (
        f"The target has no config.json, so its vocab_size is assumed to be the tokenizer's {tokenizer.size:,}. If the "
        "real value is larger, the trainers reject the map. Add the target's config.json to its folder."
    )
    return tokenizer.size, [note]


def _check_sizes(sizes: list[int], smallest: int, vocab_size: int) -> None:
    for size in sizes:
        if not smallest <= size <= vocab_size:
            raise UsageError(
                f"A draft vocabulary cannot have {size:,} tokens. Give a --size from {smallest:,} (the special and "
                f"byte tokens, which are always kept) to {vocab_size:,} (the target's whole vocabulary)."
            )


def _chart_sizes(given: list[int], chosen_size: int, smallest: int, vocab_size: int) -> list[int]:
    sizes = given if len(given) > 1 else [*_CHART_SIZES, chosen_size, vocab_size]
    return sorted({size for size in sizes if smallest <= size <= vocab_size})


def _note_on_size(map_size: int, in_config: int) -> Iterator[str]:
    if map_size != in_config:
        yield f"The draft's config has draft_vocab_size {in_config}. To train with the new map, set it to {map_size}."


def _notes_on_choice(
    occurrences: Integers, chosen: Integers, always_kept: list[int], has_trained_draft: bool
) -> Iterator[str]:
    unseen = np.count_nonzero(occurrences[chosen[len(always_kept) :]] == 0)
    if unseen and len(chosen) < len(occurrences):
        yield (
            f"The text has only {np.count_nonzero(occurrences):,} distinct tokens, so {unseen:,} of the "
            f"{len(chosen):,} chosen tokens never occur in it. Those are the lowest remaining ids. Use more text, or a "
            "smaller --size."
        )
    if has_trained_draft:
        yield "The new map does not match the draft's lm_head. Use it only to train a new draft."


def _coverage(
    groups: dict[str, Counts], in_draft: Mask | None, tokenizer: TargetTokenizer, held_out: list[SizeCoverage]
) -> tuple[dict[str, TextCoverage], TextCoverage | None]:
    """Return the coverage of each group and of all groups: by the trained draft, or else by the chosen vocabulary."""
    if not groups:
        return {}, None
    if in_draft is None:
        (row,) = held_out
        tokens = {name: int(counts.by_token.sum()) for name, counts in groups.items()}
        by_text = {name: TextCoverage(tokens=tokens[name], coverage=row.texts[name]) for name in groups}
        return by_text, TextCoverage(tokens=sum(tokens.values()), coverage=row.coverage)

    def measure(occurrences: Integers, rounds: float) -> TextCoverage:
        missing = occurrences * ~in_draft
        token_ids = [token for token in ranked_tokens(missing, [])[:_MISSING_TOKENS].tolist() if missing[token]]
        texts = zip(token_ids, tokenizer.texts_of(token_ids), strict=True)
        return TextCoverage(
            tokens=int(occurrences.sum()),
            coverage=occurrences[in_draft].sum() / occurrences.sum(),
            max_accept_length=occurrences.sum() / rounds,
            missing=[MissingToken(id=token, text=text, count=int(missing[token])) for token, text in texts],
        )

    by_text = {name: measure(counts.by_token, counts.fewest_rounds) for name, counts in groups.items()}
    return by_text, measure(total_occurrences(groups), sum(counts.fewest_rounds for counts in groups.values()))
