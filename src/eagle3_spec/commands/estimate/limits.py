"""Find the ways in which a set-up differs from all the published measurements that the model was fitted to."""

from collections.abc import Iterator
from dataclasses import dataclass

from eagle3_spec.commands.estimate.timing import Setup
from eagle3_spec.engines import engine_title
from eagle3_spec.facts.speedups import MeasuredSetups
from eagle3_spec.wording import count, size

# The engines use about this fraction of a GPU's memory for the weights and the KV cache.
USABLE_MEMORY = 0.9
# The time for attention is modelled, so a context may be this many times longer than the longest measured one.
_TRUSTED_CONTEXT_FACTOR = 2


@dataclass(frozen=True)
class Extrapolation:
    """One way in which a set-up is outside the measurements."""

    sentence: str
    is_modelled: bool = False
    """True if the timing model accounts for the difference. Otherwise the outlook cannot be `faster`."""


def fits_in_memory(setup: Setup, cached_tokens: float = 0) -> bool:
    if setup.gpu.memory_gib is None:
        return True
    weights = (setup.target.stored_bytes + 2 * setup.draft_weights) / setup.tp
    return weights + cached_tokens * setup.target.cache_bytes(setup.tp) <= USABLE_MEMORY * setup.gpu.memory_gib * 2**30


def extrapolations(setup: Setup, measured: MeasuredSetups) -> Iterator[Extrapolation]:
    yield from _hardware_extrapolations(setup, measured)
    target = setup.target
    if setup.engine not in measured.engines:
        yield Extrapolation(f"No measurement used {engine_title(setup.engine)}, so vLLM's estimate is used.")
    for feature in target.unmodelled:
        yield Extrapolation(f"The target has {feature}, which the estimate does not account for.")
    if target.cache.layers < target.layers and not target.unmodelled:
        yield Extrapolation(
            "No measured target has sliding-window layers. Their KV cache is not counted.", is_modelled=True
        )
    if target.bits not in measured.weight_bits:
        yield Extrapolation(f"No measured target has {target.bits}-bit weights.", is_modelled=True)
    if setup.context > measured.max_context:
        is_near = setup.context <= _TRUSTED_CONTEXT_FACTOR * measured.max_context
        yield Extrapolation(f"No measurement had a mean context of more than {measured.max_context:,} tokens.", is_near)
    if setup.draft_steps > measured.max_draft_steps:
        yield Extrapolation(f"No measurement had more than {measured.max_draft_steps} draft steps.")
    max_batch = measured.max_moe_batch if target.experts else measured.max_dense_batch
    if setup.batch > max_batch:
        kind = "mixture-of-experts" if target.experts else "dense"
        yield Extrapolation(f"No measurement of a {kind} target had a batch of more than {max_batch}.")


def _hardware_extrapolations(setup: Setup, measured: MeasuredSetups) -> Iterator[Extrapolation]:
    """Yield the problems with the GPUs, and the reasons why the set-up may not run at all."""
    gpu = setup.gpu
    gpus = count(setup.tp, f"{gpu.name} GPU")
    if gpu.name not in measured.gpus or not gpu.source:
        figures = f"{gpu.bandwidth:g} TB/s and {gpu.tflops:g} TFLOP/s"
        yield Extrapolation(f"No measurement used this GPU, so the estimate relies on its {figures}.", bool(gpu.source))
    if setup.tp > measured.max_tp:
        yield Extrapolation(
            f"No measurement used more than {measured.max_tp} GPUs. Communication between nodes is not modelled."
        )
    if setup.target.heads % setup.tp:
        yield Extrapolation(
            f"The target's {setup.target.heads} attention heads cannot be split over {gpus}. Check --tp."
        )
    if setup.prompt_tokens + setup.output_tokens > setup.target.context_length:
        yield Extrapolation(f"A request does not fit the target's context of {setup.target.context_length:,} tokens.")
    if not fits_in_memory(setup):
        weights = size(round(setup.target.stored_bytes))
        yield Extrapolation(
            f"The target's {weights} of weights probably do not fit on {gpus}. Check --tp and --quantization."
        )
    elif not fits_in_memory(setup, setup.batch * setup.context):
        yield Extrapolation(f"The KV cache for the largest batches probably does not fit on {gpus}.")
