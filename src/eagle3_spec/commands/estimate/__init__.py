"""The `estimate` command: predict from the two configs how much faster a draft makes serving.

`timing.py` is the model. scripts/fit_speedups.py fits its constants to the published measurements in measurements/.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.sidefiles import side_quantisation
from eagle3_spec.checkpoint.target import Target, open_target
from eagle3_spec.commands.arguments import as_list, check_choice, check_positive, check_range
from eagle3_spec.commands.estimate.acceptance import Drafting, given_drafting, probed_drafting
from eagle3_spec.commands.estimate.limits import fits_in_memory
from eagle3_spec.commands.estimate.rows import Estimator
from eagle3_spec.commands.estimate.target_sizes import QUANTISATIONS, target_sizes
from eagle3_spec.commands.estimate.timing import Setup
from eagle3_spec.commands.probe_reports import read_probe_reports, report_for_path
from eagle3_spec.engines import engine_key, engine_title, without_version
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.facts.speedups import Gpu, known_gpus, published_fit
from eagle3_spec.io.locate import SourceLike, locate
from eagle3_spec.report.estimate import PROMPT_TOKENS, SpeedupEstimate
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import check
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensors.sizes import cache_bytes
from eagle3_spec.spec.tensors.table import usual_rows
from eagle3_spec.wording import clip, listing, printable, suggestion

BATCHES = (1, 2, 4, 8, 16, 32, 64)
OUTPUT_TOKENS = 400
_MAX_COUNT = 10**7
_MAX_DRAFT_TOKENS = 64
_TP_SIZES = (1, 2, 4, 8, 16, 32, 64)
_LAYER_ROLES = ("query", "key_value", "fused_qkv", "output", "mlp")


def estimate_speedup(
    source: SourceLike,
    target: SourceLike,
    *,
    gpu: str,
    engine: str,
    tp: int | None = None,
    batches: int | Iterable[int] = BATCHES,
    accept_length: float | None = None,
    probe: ProbeReport | SourceLike | None = None,
    draft_tokens: int | None = None,
    topk: int | None = None,
    tree_tokens: int | None = None,
    prompt_tokens: int | None = None,
    output_tokens: int = OUTPUT_TOKENS,
    quantization: str | None = None,
    bandwidth: float | None = None,
    tflops: float | None = None,
    measured_speedup: float | None = None,
    measured_batch: int | None = None,
) -> SpeedupEstimate:
    """Estimate the accept length at which a draft breaks even, and the speed-up for a given accept length.

    This reads only the two configs. A predicted slow-down is a result, and not an error.

    Args:
        source: The draft: a config file, a checkpoint folder or a Hub repository.
        target: The target: a config file, a folder or a Hub repository.
        gpu: The GPU's name, such as `H200`. An unknown GPU also needs `bandwidth`, `tflops` and `tp`.
        engine: `vllm` or `sglang`.
        tp: The number of GPUs. The default is the smallest power of two that holds the weights.
        batches: The numbers of requests that run at the same time.
        accept_length: The draft's accept length with `draft_tokens`.
        probe: A probe's report, or a file with its JSON, to take the accept length from.
        draft_tokens: The length of the drafted chain, or the depth of a tree. The default is the probe's, or else 3.
        topk: For a tree, the number of branches at each step.
        tree_tokens: For a tree, the number of tokens that the target verifies in each round.
        prompt_tokens: The length of a typical prompt. The default is 200, or the probe's mean if that is longer.
        output_tokens: The length of a typical answer.
        quantization: The type of the target's weights, such as `fp8`, if it differs from the target's config.
        bandwidth: The GPU's memory bandwidth, in terabytes per second.
        tflops: The GPU's dense bfloat16 TFLOP/s.
        measured_speedup: The speed-up that you measured with these settings. It calibrates the estimate.
        measured_batch: The batch size of that measurement.

    Raises:
        UsageError: An argument is invalid, or the draft or the target does not exist.
        CannotCheckError: The sizes in one of the configs cannot be read.
    """
    batches = as_list(batches)
    _check_counts(tp=tp, topk=topk, tree_tokens=tree_tokens, draft_tokens=draft_tokens, measured_batch=measured_batch)
    _check_counts(prompt_tokens=prompt_tokens, output_tokens=output_tokens)
    if not batches:
        raise UsageError("Give at least one batch size.")
    for batch in batches:
        _check_counts(batch=batch)
    check_choice("quantization", quantization, (None, *QUANTISATIONS))
    chosen_gpu = _gpu(gpu, bandwidth, tflops)
    engine = without_version(engine_key(engine))
    opened_target = open_target(target)
    label, draft, notes = _read_draft(source, opened_target)
    if probe is not None and accept_length is not None:
        raise UsageError("Give --accept-length or --probe, not both.")
    if probe is None:
        drafting = given_drafting(accept_length, draft_tokens, topk, tree_tokens)
    else:
        report = probe if isinstance(probe, ProbeReport) else report_for_path(read_probe_reports(probe), label)
        drafting = probed_drafting(report, draft_tokens, topk, tree_tokens)
        prompt_tokens = prompt_tokens or max(report.mean_prompt_tokens or 0, PROMPT_TOKENS)
        if not report.server and (report.source, report.target) != (label, opened_target.location.label):
            notes.append(f"The accept length is from a probe of {report.source} on {report.target}.")
    prompt_tokens = prompt_tokens or PROMPT_TOKENS
    setup = Setup(
        target=target_sizes(opened_target.config, side_quantisation(opened_target.location), quantization),
        draft_weights=draft_weights(draft),
        gpu=chosen_gpu,
        tp=tp or 1,
        engine=engine,
        batch=1,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        draft_steps=drafting.steps,
        topk=drafting.topk,
        tree_tokens=drafting.tree_tokens,
    )
    if tp is None and chosen_gpu.memory_gib is None:
        raise UsageError("The memory of this GPU is not known, so the number of GPUs cannot be worked out. Add --tp.")
    if tp is None:
        setup = next((larger for size in _TP_SIZES if fits_in_memory(larger := replace(setup, tp=size))), setup)
        notes += [f"The weights need {setup.tp} GPUs. If you use another number, give --tp."] if setup.tp > 1 else []
    estimator = Estimator(published_fit(), drafting)
    if measured_speedup is not None or measured_batch is not None:
        estimator.calibrate(setup, measured_speedup, measured_batch)
    return SpeedupEstimate(
        source=label,
        target=opened_target.location.label,
        gpu=chosen_gpu.name,
        tp=setup.tp,
        engine=engine_title(engine),
        weight_bits=setup.target.bits,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        draft_tokens=drafting.steps,
        topk=drafting.topk,
        tree_tokens=drafting.tree_tokens,
        accept_length=drafting.accept_length,
        measured_speedup=measured_speedup,
        measured_batch=measured_batch,
        cache_share=cache_bytes(replace(draft, dtype=None), setup.tp) / setup.target.cache_bytes(setup.tp),
        rows=[estimator.row(replace(setup, batch=batch)) for batch in dict.fromkeys(batches)],
        notes=[*notes, *_assumptions(setup, drafting)],
    )


def _check_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        check_positive(name, value)
        check_range(
            f"--{name.replace('_', '-')}", value, 1, _MAX_DRAFT_TOKENS if name == "draft_tokens" else _MAX_COUNT
        )


def draft_weights(draft: DraftSpec) -> int:
    """Return the number of weights that each draft step reads: those of its layers and of lm_head."""
    layers = sum(row.elements for row in usual_rows(draft) if row.role in _LAYER_ROLES)
    return layers + draft.hidden_size * draft.draft_vocab_size


def _gpu(name: str, bandwidth: float | None, tflops: float | None) -> Gpu:
    def normalised(text: str) -> str:
        return re.sub(r"nvidia|geforce|[\W_]", "", text.lower())

    check_range("The bandwidth in TB/s", bandwidth, 0.01, 100)
    check_range("The TFLOP/s", tflops, 1, 100_000)
    gpus = known_gpus()
    by_name = {normalised(alias): gpu for gpu in gpus.values() for alias in (gpu.name, *gpu.aliases)}
    known = by_name.get(normalised(str(name)))
    if known and (bandwidth or tflops):
        return replace(known, bandwidth=bandwidth or known.bandwidth, tflops=tflops or known.tflops, source="")
    if known:
        return known
    if bandwidth and tflops:
        return Gpu(str(name), bandwidth, tflops)
    raise UsageError(
        f"The GPU {clip(repr(name))} is not known.{suggestion(str(name).upper(), gpus, 0.7)} Choose one of "
        f"{', '.join(gpus)}, or describe your GPU with --bandwidth and --tflops."
    )


def _read_draft(source: SourceLike, target: Target) -> tuple[str, DraftSpec, list[str]]:
    """Return the draft's name, its sizes, and a note if its config has errors."""
    result = check(locate(source), Options("config", target, report_verdicts=False))
    label = result.draft.location.label
    if result.draft.parameters is None:
        cause = next((error.finding.message for error in result.errors), result.report.incomplete or "")
        raise CannotCheckError(printable(f"The sizes of {label} cannot be read. {cause} Run `eagle3-spec validate`."))
    if not (algorithm := result.draft.algorithm).has_speedup_measurements:
        raise CannotCheckError(
            printable(
                f"{label} is {algorithm.a_draft}. estimate was fitted only to measurements of EAGLE-3 drafts, so it "
                "cannot predict this speed-up. Measure it on your server. `eagle3-spec probe` gives the accept length."
            )
        )
    rules = dict.fromkeys(error.finding.rule for error in result.draft_errors)
    note = f"The draft's config has errors ({listing(rules)}), so it may not run at all. Run `eagle3-spec validate`."
    return label, result.draft.from_config, [note] if rules else []


def _assumptions(setup: Setup, drafting: Drafting) -> Iterator[str]:
    if drafting.measured and drafting.steps not in drafting.measured:
        yield f"The probe did not measure {drafting.steps} draft tokens, so this accept length is extrapolated."
    if setup.engine == "sglang":
        yield (
            "No SGLang measurement is known to have used overlap scheduling, which is the default from SGLang 0.5.11. "
            "With it, the speed-up may be higher."
        )
    if setup.target.experts:
        yield (
            "Estimates for mixture-of-experts targets are the least certain, and have predicted a gain where serving "
            "was really slower. Expert parallelism is not modelled."
        )
