"""The commands that predict whether a draft pays off without running any model: vocab and estimate."""

import argparse
import re
from pathlib import Path

from eagle3_spec.cli import arguments as shared
from eagle3_spec.cli import console
from eagle3_spec.errors import EXIT_FAILED, EXIT_PASSED
from eagle3_spec.spec.settings import DRAFT_TOKENS


def add_vocab_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        nargs="?",
        metavar="DRAFT",
        help="a trained draft, whose vocabulary is measured. Without it, a vocabulary is chosen from the text. "
        "With a config file, only its draft_vocab_size is used",
    )
    add(
        "--target",
        required=True,
        metavar="SOURCE",
        help="the target's folder or Hub repository. Only its config and its tokenizer are read",
    )
    add(
        "--text",
        nargs="+",
        action="extend",
        default=[],
        dest="texts",
        metavar="FILE",
        help="plain text, or chat logs in any format that `probe` reads. In a chat log, the answers are counted",
    )
    add(
        "--size",
        nargs="+",
        action="extend",
        type=_sizes,
        default=[],
        dest="sizes",
        metavar="N",
        help="the vocabulary size to choose, or several sizes to compare (default: the draft's size, or else 32000)",
    )
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="write the chosen d2t and t2d to this new .pt file for SpecForge, and to two .npy files for speculators",
    )
    add(
        "--draft-tokens",
        type=shared.positive_number,
        metavar="N",
        help=f"draft tokens per round, for the accept length's upper bound (default: {DRAFT_TOKENS}, or a whole block)",
    )
    add(
        "--min-coverage",
        type=float,
        metavar="X",
        help="fail if the coverage of any file or category is below X, such as 0.9",
    )
    shared.add_ignore(parser)
    shared.add_format(parser)


def _sizes(text: str) -> list[int]:
    """Parse one size, such as 32,000, or a list of sizes, such as 8000,32000."""
    is_list = re.search(r",\d{4}|\d{4},", text)
    return shared.number_list(text) if is_list else [shared.positive_number(text)]


def run_vocab(arguments: argparse.Namespace) -> int:
    from eagle3_spec.commands.vocab import vocab_coverage
    from eagle3_spec.render.vocab import vocab_markdown, vocab_text

    arguments.sizes = [size for sizes in arguments.sizes for size in sizes]
    with console.progress_bar() as progress:
        report = vocab_coverage(**shared.as_keywords(arguments), progress=progress)
    console.show(arguments.format, report, vocab_text, vocab_markdown)
    return EXIT_PASSED if report.ok else EXIT_FAILED


def add_estimate_arguments(parser: argparse.ArgumentParser) -> None:
    from eagle3_spec.commands.estimate import BATCHES, OUTPUT_TOKENS
    from eagle3_spec.commands.estimate.target_sizes import QUANTISATIONS
    from eagle3_spec.facts.speedups import known_gpus
    from eagle3_spec.report.estimate import PROMPT_TOKENS

    def add_number(group: shared.ParserOrGroup, name: str, text: str, default: int | None = None) -> None:
        group.add_argument(name, type=shared.positive_number, default=default, metavar="N", help=text)

    parser.add_argument("source", metavar="DRAFT", help="the draft's config file, folder or Hub repository")
    shared.add_target(parser, required=True)
    shared.add_format(parser)

    group = parser.add_argument_group("the server")
    add = group.add_argument
    gpus = ", ".join(known_gpus())
    add("--gpu", required=True, metavar="NAME", help=f"one of {gpus}, or any name with --bandwidth and --tflops")
    add("--bandwidth", type=float, metavar="TB/S", help="the GPU's memory bandwidth, in terabytes per second")
    add("--tflops", type=float, metavar="X", help="the GPU's dense bfloat16 TFLOP/s")
    add("--engine", required=True, metavar="NAME", help="vllm or sglang. Other engines get vLLM's estimate")
    add_number(group, "--tp", "the number of GPUs (default: the smallest power of two that holds the weights)")
    add("--quantization", choices=QUANTISATIONS, help="the type of the target's weights (default: as its config says)")

    group = parser.add_argument_group("the traffic")
    group.add_argument(
        "--batch",
        type=shared.number_list,
        default=BATCHES,
        dest="batches",
        metavar="N,N,...",
        help=f"the numbers of requests that run at the same time (default: {','.join(map(str, BATCHES))})",
    )
    add_number(group, "--prompt-tokens", f"the length of a typical prompt (default: {PROMPT_TOKENS}, or the probe's)")
    add_number(group, "--output-tokens", f"the length of a typical answer (default: {OUTPUT_TOKENS})", OUTPUT_TOKENS)

    group = parser.add_argument_group("the draft")
    add = group.add_argument
    add("--accept-length", type=float, metavar="X", help="the draft's accept length with this many --draft-tokens")
    add("--probe", metavar="FILE", help="take the accept length from this output of `probe --format json`")
    add_number(group, "--draft-tokens", f"the length of the drafted chain (default: the probe's, or {DRAFT_TOKENS})")
    add_number(group, "--topk", "for a tree, the number of branches at each step. --draft-tokens is then its depth")
    add_number(group, "--tree-tokens", "for a tree, the tokens verified in a round (--speculative-num-draft-tokens)")

    group = parser.add_argument_group("calibration with one measured run")
    group.add_argument(
        "--measured-speedup",
        type=float,
        metavar="X",
        help="the throughput with the draft divided by the throughput without it, measured with these settings",
    )
    add_number(group, "--measured-batch", "the batch size of that run")


def run_estimate(arguments: argparse.Namespace) -> int:
    from eagle3_spec.commands.estimate import estimate_speedup
    from eagle3_spec.render.estimate import estimate_markdown, estimate_text

    console.show(arguments.format, estimate_speedup(**shared.as_keywords(arguments)), estimate_text, estimate_markdown)
    return EXIT_PASSED
