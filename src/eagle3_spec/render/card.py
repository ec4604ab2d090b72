"""The output of `inspect --format card`: a model card for the Hub. It must never contain a local path."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from eagle3_spec.engines import DEFAULT_ENGINES, engine_title
from eagle3_spec.render.blocks import markdown_table
from eagle3_spec.render.inspection import sheet_tables
from eagle3_spec.render.markup import escape, fenced
from eagle3_spec.render.probe import with_interval
from eagle3_spec.render.summary import engine_label
from eagle3_spec.report.inspection import Inspection
from eagle3_spec.report.launch import Launch
from eagle3_spec.report.probe import Group, ProbeReport
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.version import __version__
from eagle3_spec.wording import count, listing

_TAGS = ("speculative-decoding", "draft-model")
_NOT_KNOWN = "not known"


@dataclass(frozen=True)
class EngineFacts:
    launch: Launch
    """The command for the newest known release."""
    known_releases: Sequence[str]
    serving_releases: Sequence[str]
    """The releases that serve the draft as it was trained, with the flags that `launch` prints for each."""


@dataclass(frozen=True, kw_only=True)
class CardFacts:
    sheet: Inspection
    algorithm: str
    algorithm_title: str
    repo_id: str | None
    base_model: str | None
    is_other_base_model: bool
    """Whether the name of a local target suggests that it is not `base_model`."""
    is_training_state: bool
    target: TargetSpec | None
    target_commit: str | None
    tokenizer: tuple[str, str] | None
    """The name and the SHA-256 of the target's tokenizer file."""
    taps_ambiguity: str | None
    engines: list[EngineFacts]
    probe: ProbeReport | None


def card_markdown(facts: CardFacts) -> str:
    from huggingface_hub import ModelCard, ModelCardData  # huggingface_hub is slow to import

    serving = (engine.launch.engine for engine in facts.engines if engine.launch.version in engine.serving_releases)
    data = ModelCardData(
        base_model=facts.base_model,
        library_name="speculators" if facts.sheet.dialect == "speculators" else None,
        pipeline_tag="text-generation",
        tags=[facts.algorithm, *_TAGS, *(name for name in serving if name in DEFAULT_ENGINES)],
    )
    sections = (_introduction, _target, _serving, _acceptance, _vocabulary, _spec_sheet)
    body = "\n\n".join(block for section in sections for block in section(facts))
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n{body}\n"))


def card_notices(facts: CardFacts) -> Iterator[str]:
    """Yield what the author should know before publishing the card, such as a fact that it lacks."""
    if facts.is_training_state:
        yield "No engine can load a training state. Publish this card with the export that `eagle3-spec fix` writes."
    if facts.is_other_base_model:
        yield "The target's folder seems to be named after another model than --base-model. Check both."
    if facts.probe and not facts.probe.ok:
        yield "The draft did not pass the probe, and the card says so."
    if facts.target is None:
        yield "The card has no launch commands, because no --target was given."
    elif facts.target_commit is None:
        yield "The card does not give the target's revision. To add it, give the target's Hub id as --target."
    if facts.base_model is None:
        yield "The card has no base_model. Give the target's Hub id with --base-model."
    if facts.engines and facts.repo_id is None:
        yield "The card's commands have the placeholder DRAFT. Give the draft's future Hub id with --repo-id."
    if facts.probe is None:
        yield "The card has no measured acceptance. Give the output of `probe --format json` with --probe."


def _introduction(facts: CardFacts) -> Iterator[str]:
    title = facts.algorithm_title
    for_target = f" for {escape(facts.base_model)}" if facts.base_model else ""
    yield f"# {title} draft{for_target}"
    # A Hub id has no character that could end the link.
    target = f"[{escape(facts.base_model)}](https://huggingface.co/{facts.base_model})" if facts.base_model else None
    yield (
        f"This is a draft model for speculative decoding with {title}. It proposes tokens, and "
        f"{target or 'its target model'} verifies them, which can make that model generate faster. The draft has "
        f"{facts.sheet.parameters.total:,} parameters. It cannot generate text by itself."
    )


def _target(facts: CardFacts) -> Iterator[str]:
    yield "## Target"
    rows = [["model", facts.base_model or _NOT_KNOWN], ["revision", facts.target_commit or _NOT_KNOWN]]
    if facts.target:
        rows.append(["architecture", facts.target.architecture])
    file, digest = facts.tokenizer or ("the tokenizer", _NOT_KNOWN)
    rows.append([f"SHA-256 of {file}", digest])
    if taps := facts.sheet.taps:
        total = f" (of {facts.target.layers})" if facts.target else ""
        rows.append(["taps", f"the draft reads the hidden states after layers {listing(taps, len(taps))}{total}"])
    yield markdown_table([["Target", ""], *rows])
    if facts.taps_ambiguity:
        yield escape(facts.taps_ambiguity)


def _serving(facts: CardFacts) -> Iterator[str]:
    if not facts.engines:
        return
    yield "## Serving"
    rows = [
        [engine_title(engine.launch.engine), _ranges(engine) or "none that is known", _span(engine.known_releases)]
        for engine in facts.engines
    ]
    yield markdown_table([["Engine", "Releases that serve this draft as it was trained", "Releases checked"], *rows])
    yield (
        "eagle3-spec derived this table from each release's code, and did not start a server. Each command below is "
        "for the release in its heading. For another release, `eagle3-spec launch --engine NAME@VERSION` prints the "
        "flags."
    )
    for engine in facts.engines:
        launch = engine.launch
        yield f"### {escape(engine_label(launch))}"
        if launch.command:
            yield fenced(launch.command, "sh")
        else:
            yield escape(f"This release cannot serve the draft as it was trained. {'. '.join(launch.obstacles)}.")
        yield from map(escape, launch.notes)


def _ranges(engine: EngineFacts) -> str:
    runs = groupby(engine.known_releases, lambda version: version in engine.serving_releases)
    return ", ".join(_span(list(versions)) for serves, versions in runs if serves)


def _span(versions: Sequence[str]) -> str:
    return versions[0] if len(versions) == 1 else f"{versions[0]} to {versions[-1]}"


def _percentage(fraction: float | None) -> str:
    return with_interval(fraction, None, ".1%")


def _acceptance(facts: CardFacts) -> Iterator[str]:
    """Show the probe's figures. Its notes, its source and its target are left out, because they may be local paths."""
    yield "## Acceptance"
    report = facts.probe
    if report is None:
        yield "The acceptance has not been measured."
        return
    yield escape(
        f"The accept length is {report.accept_length:.2f}. That is the mean number of tokens that the target generates "
        f"in one round of drafting and verifying. {_method(report)}"
    )
    if not report.ok:
        yield "**The draft did not pass this measurement: the target accepts too few of its tokens.**"
    rows = [_acceptance_row("all", report)]
    for number, (name, group) in enumerate(report.groups.items(), 1):
        label = f"category {number}" if "/" in name or "\\" in name else name  # such a name may be a path
        rows.append(_acceptance_row(label, group))
    yield markdown_table([["Prompts", "Sequences", "Accept length (95% interval)", "Vocabulary coverage"], *rows])
    if report.steps:
        steps = [[str(number), _percentage(step.top1)] for number, step in enumerate(report.steps, 1)]
        earlier = "were accepted" if report.server else "are the right ones"
        yield f"This is how often each draft token equals the target's choice, if the tokens before it {earlier}:"
        yield markdown_table([["Position in the round", "Top-1 agreement"], *steps])


def _acceptance_row(label: str, figures: ProbeReport | Group) -> list[str]:
    accept_length = with_interval(figures.accept_length, figures.accept_length_interval, ".2f")
    return [label, f"{figures.sequences:,}", accept_length, _percentage(figures.coverage)]


def _method(report: ProbeReport) -> str:
    server = report.server
    steps = server.draft_steps if server else len(report.steps)
    drafting = f"{count(steps, 'draft token')} in each round" if steps else "an unknown number of draft tokens"
    if server and server.tree_tokens:
        drafting = f"a tree of {server.tree_tokens} tokens in each round"
    decoding = f"sampling at temperature {server.temperature:g}" if server and server.temperature else "greedy decoding"
    place = f"on a running {report.engine or ''} server".replace("  ", " ") if server else "without a server"
    return f"It was measured by eagle3-spec {report.tool_version} {place}, with {decoding} and {drafting}."


def _vocabulary(facts: CardFacts) -> Iterator[str]:
    yield "## Vocabulary"
    sheet = facts.sheet
    if sheet.draft_vocab_size >= sheet.vocab_size:
        yield f"The draft can propose all of the target's {sheet.vocab_size:,} tokens."
        return
    text = f"The draft can propose {sheet.draft_vocab_size:,} of the target's {sheet.vocab_size:,} tokens."
    if facts.probe and facts.probe.coverage is not None:
        text += f" They cover {facts.probe.coverage:.1%} of the tokens in the measured answers."
    else:
        text += " Their coverage of real text has not been measured."
    yield f"{text} Expect less speed-up on text that needs other tokens, such as text in another language."


def _spec_sheet(facts: CardFacts) -> Iterator[str]:
    yield "## Spec sheet"
    if len(facts.sheet.aux_ids) > 1 and not facts.taps_ambiguity:
        yield "The lists of layer ids below select the same taps. The engines number the layers differently."
    yield from sheet_tables([facts.sheet], without=("Checkpoint", "Files"))
    yield f"Written by eagle3-spec {__version__}."
