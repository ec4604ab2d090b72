"""Choose and check the taps of a new draft, for any algorithm."""

from eagle3_spec.algorithms.training import Choice, Reference, Trainer
from eagle3_spec.errors import UsageError
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import count, listing, show

_LAYERS_AFTER_LAST_TAP = 3  # EAGLE-3's last default tap is N − 3


def lowest_tap(target: TargetSpec) -> int:
    """Return the first tap after the layers in which a vision model adds image features."""
    return target.early_vision_layers + 1


def nearest_valid_taps(preferred: Taps, target: TargetSpec) -> Taps:
    """Return the closest taps that are distinct, and that lie after any image features and before the last layer."""
    lowest = lowest_tap(target)
    if target.layers - lowest < len(preferred):
        raise UsageError(
            f"The target has {count(target.layers, 'layer')}, but {len(preferred)} taps need at least "
            f"{lowest + len(preferred)}. Give fewer taps with --taps, and add --trainer speculators."
        )
    taps: list[int] = []
    for index, tap in enumerate(preferred):
        highest = target.layers - (len(preferred) - index)  # leave room for the remaining taps
        taps.append(min(max(tap, lowest), highest))
        lowest = taps[-1] + 1
    return tuple(taps)


def scaled_taps(reference_taps: Taps, reference: Reference, target: TargetSpec) -> tuple[Taps, str]:
    """Return taps at the same relative depths as the reference's taps, and the reason to show."""
    spec = reference.spec
    name = reference.name
    has_same_sizes = (spec.target_hidden_size, spec.vocab_size) == (target.hidden_size, target.vocab_size)
    fits_target = reference_taps[0] >= lowest_tap(target) and target.layers // 2 < reference_taps[-1] < target.layers
    if has_same_sizes and fits_target:
        return reference_taps, f"copied from {name}, whose target has the same hidden size and vocabulary size"
    # A draft's config does not record its target's number of layers, so estimate that from the last tap.
    assumed_layers = reference_taps[-1] + _LAYERS_AFTER_LAST_TAP
    scaled = tuple(round(tap * target.layers / assumed_layers) for tap in reference_taps)
    reason = f"scaled from {show(reference_taps)} in {name}, assuming that its target has {assumed_layers} layers"
    return nearest_valid_taps(scaled, target), reason


def check_taps(taps: Taps, target: TargetSpec, trainer: Trainer) -> None:
    # A tap after the last layer is not allowed: trainers and engines disagree on whether it includes the final norm.
    if taps[0] < 1 or taps[-1] >= target.layers:
        raise UsageError(
            f"The taps must be between 1 and {target.layers - 1} for a target with {target.layers} layers, but they "
            f"are {show(taps)}. Choose other taps with --taps."
        )
    if trainer.tap_count not in (None, len(taps)):
        raise UsageError(
            f"{trainer.title} needs exactly {trainer.tap_count} taps. Give that many, or use --trainer speculators."
        )


def taps_choice(key: str, taps: Taps, reason: str, target: TargetSpec) -> Choice:
    explanation = f"the draft reads the target after {listing(taps, len(taps))} of its {target.layers} layers"
    return Choice({key: list(taps)}, reason, f"taps {show(taps)} ({explanation})")
