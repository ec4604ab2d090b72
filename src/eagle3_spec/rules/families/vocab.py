"""The vocabulary maps. The rules go from the most specific cause to the least, and stop at the first."""

from collections import Counter
from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Blocked
from eagle3_spec.rules.context import Run, until_corrected
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.tensors.stored import INTEGERS
from eagle3_spec.spec.vocab import MAP_IN_FILE, VocabMaps
from eagle3_spec.wording import count

FAMILY = Family("vocab", keys=("vocab_size", "draft_vocab_size"))
_RESTORE = "Restore the map that the head was trained with. A newly built map would not match its rows."
_SIZES = ("draft-vocab-size",)


def _maps(run: Run) -> VocabMaps:
    layout = run.draft.layout
    if run.draft.maps.d2t is None and ("d2t" in layout.tensors or layout.spec.reduced):
        raise Blocked("there is no usable d2t")
    if "vocab_size" in run.draft.parsed.unreadable - {item.field for item in layout.implied}:
        raise until_corrected("vocab_size")
    return run.draft.maps


def _names(run: Run, *maps: str) -> list[str]:
    return [run.draft.layout.tensors[name].name for name in maps if name in run.draft.layout.tensors]


@Rule("map-missing", FAMILY, "error", "structure", also_in=("tensors",))
def map_missing(run: Run) -> Iterator[Problem]:
    """A draft with a reduced vocabulary stores d2t. t2d is optional, since no engine uses it.

    Why: Both engines silently take draft ids for target ids, and almost nothing is accepted.
    Fix: Store the map that the head was trained with.
    """
    layout = run.complete_layout
    spec = layout.spec
    if "vocab_size" in run.draft.parsed.unreadable:
        raise until_corrected("vocab_size")
    if any(row.name == "d2t" for row in layout.missing):
        message = f"d2t is missing, though the draft has only {spec.draft_vocab_size} of {spec.vocab_size} tokens."
        rebuild = " It may follow from the stored mask: d2t = t2d.nonzero().flatten() − arange(draft_vocab_size)."
        hint = "Store the map that the head was trained with." + (rebuild if "t2d" in layout.tensors else "")
        if side := run.draft.side_map:
            message += f" The map is in {side[0]}, where no engine looks."
            hint = f"Store it with the weights: d2t = {MAP_IN_FILE} − arange(draft_vocab_size)."
        expected = f"int64 [{spec.draft_vocab_size}]"
        yield Problem(message, hint, tensors=["d2t"], expected=expected, actual="absent", fixable=bool(side))


@Rule("map-dtype", FAMILY, "error", "structure", fixable=True, also_in=("tensors",))
def map_dtype(run: Run) -> Iterator[Problem]:
    """d2t holds integers, and t2d is a boolean mask.

    Why: A map that was cast with the weights gives float token ids, and in 16 bits it loses their values.
    Fix: Store d2t as int64 and t2d as bool, from the original map.
    """
    d2t, t2d = (run.draft.layout.tensors.get(name) for name in ("d2t", "t2d"))
    wrong = {}
    if d2t and d2t.dtype not in INTEGERS:
        wrong["an integer dtype"] = d2t
    if t2d and (t2d.dtype not in ("BOOL", "U8") or (run.draft.layout.fits("t2d") and run.draft.maps.t2d is None)):
        wrong["a boolean mask"] = t2d
    if wrong:
        facts = [f"{tensor.name} holds {tensor.type_name} values, but needs {need}." for need, tensor in wrong.items()]
        hint = "Store d2t as int64 and t2d as bool." if t2d else "Store d2t as int64."
        if d2t and d2t.dtype in ("BF16", "F16"):
            hint += " Take d2t from the original map, because 16 bits round its offsets."
        (need, first), names = next(iter(wrong.items())), [tensor.name for tensor in wrong.values()]
        yield Problem(" ".join(facts), hint, tensors=names, expected=need, actual=first.type_name)


@Rule("map-placeholder", FAMILY, "error", "structure", after=_SIZES, effect="degrades")
def map_placeholder(run: Run) -> Iterator[Problem]:
    """With a reduced vocabulary, the maps are not the placeholders that trainers start with.

    Why: An all-zero d2t lets the draft propose only the lowest token ids, while training metrics look fine.
    Fix: Load the vocabulary mapping before the export.
    """
    maps = _maps(run)
    if not run.draft.layout.spec.reduced or maps.d2t is None:
        return
    if not any(maps.d2t):
        found = "only counts up from 0" if run.draft.from_weights.trainer_format.absolute_d2t else "is all zeros"
        message = f"d2t {found}, a placeholder that was never filled: only ids below {len(maps.d2t)} are drafted."
        names = _names(run, "d2t", *(["t2d"] if maps.mask_is_uniform else []))
        yield Problem(message, _RESTORE, tensors=names, expected="offsets to the kept tokens", actual="all zeros")
    elif maps.mask_is_uniform:
        found = "all true" if maps.kept else "all false"
        hint = "Set t2d true at i + d2t[i] for every i, or leave t2d out."
        message = f"t2d is {found}, a placeholder that was never filled."
        tensors = _names(run, "t2d")
        yield Problem(message, hint, tensors=tensors, effect="none", expected=f"{len(maps.d2t)} true", actual=found)


@Rule("map-absolute", FAMILY, "error", "structure", after=_SIZES, effect="degrades", fixable=True)
def map_absolute(run: Run) -> Iterator[Problem]:
    """d2t holds offsets, not absolute token ids. A map that makes sense both ways is only a warning.

    Why: The engines draft token i + d2t[i], so with absolute ids nearly every token is wrong.
    Fix: Subtract the index: d2t − arange(draft_vocab_size). Only in a GGUF must the ids be absolute.
    """
    maps, hint = _maps(run), "Subtract each entry's index: d2t − arange(draft_vocab_size)."
    if run.draft.from_weights.trainer_format.absolute_d2t:
        if (stored := maps.targets) == sorted(stored) and len({*stored}) < 0.9 * len(stored):
            message = "d2t seems to hold offsets, as a checkpoint's does, but a GGUF's holds the token ids themselves."
            hint = "Use llama.cpp's own converter, which adds each entry's index."
            yield Problem(message, hint, tensors=["d2t"], expected="absolute ids", actual="offsets", fixable=False)
    elif maps.holds_absolute_ids:
        message = "d2t holds absolute token ids, but the engines read offsets: draft token i is i + d2t[i]."
        yield Problem(message, hint, tensors=_names(run, "d2t"), expected="offsets", actual="absolute ids")
    elif maps.is_ambiguous:
        message = "d2t may hold absolute token ids: read as offsets, it keeps no two neighbouring tokens."
        hint = f"{hint} If the entries are offsets after all, store t2d too, which settles it."
        yield Problem(message, hint, tensors=_names(run, "d2t"), severity="warning", fixable=False)


@Rule("map-range", FAMILY, "error", "structure", after=(*_SIZES, "map-absolute"), effect="degrades")
def map_range(run: Run) -> Iterator[Problem]:
    """Every draft token maps into the target's vocabulary.

    Why: vLLM fails at the first step, and SGLang proposes tokens that do not exist.
    Fix: Restore the map, or correct vocab_size.
    """
    maps = _maps(run)
    if outside := [index for index, token in enumerate(maps.targets) if not 0 <= token < maps.vocab_size]:
        first, limit = outside[0], f"0 to {maps.vocab_size - 1}"
        example = f"The first is {first}, which becomes {maps.targets[first]}."
        message = f"d2t maps {count(len(outside), 'draft token')} out of the range {limit}. {example}"
        hint = _RESTORE if maps.t2d else f"Check first that vocab_size is the target's. {_RESTORE}"
        yield Problem(message, hint, tensors=_names(run, "d2t"), expected=limit, actual=maps.targets[first])


@Rule("map-duplicates", FAMILY, "error", "structure", after=(*_SIZES, "map-absolute", "map-range"), effect="degrades")
def map_duplicates(run: Run) -> Iterator[Problem]:
    """No two draft tokens map to the same target token.

    Why: vLLM scatters the logits by target token, so one silently overwrites the other.
    Fix: Restore the map.
    """
    targets = _maps(run).targets
    if surplus := len(targets) - len(set(targets)):
        token = next(token for token, times in Counter(targets).items() if times > 1)
        first = targets.index(token)
        pair = f"draft tokens {first} and {targets.index(token, first + 1)}"
        message = f"d2t has {count(surplus, 'duplicate')}: {pair} both become target token {token}."
        tensors = _names(run, "d2t")
        yield Problem(message, _RESTORE, tensors=tensors, expected=f"{len(targets)} distinct", actual=len({*targets}))


@Rule(
    "map-agreement",
    FAMILY,
    "error",
    "structure",
    after=(*_SIZES, "map-placeholder", "map-absolute", "map-range", "map-duplicates"),
    effect="unknown",
)
def map_agreement(run: Run) -> Iterator[Problem]:
    """Where t2d is stored, it marks exactly the tokens that d2t maps to, in the same order.

    Why: Trainers pick the head's rows with t2d, and engines read them with d2t.
    Fix: Take both maps from the run that trained the head.
    """
    maps, spec = _maps(run), run.draft.layout.spec
    if maps.t2d is None and "t2d" in run.draft.layout.tensors:
        raise Blocked("there is no usable t2d")
    targets = list(range(spec.vocab_size)) if maps.d2t is None and maps.t2d else maps.targets
    # At the full vocabulary, some trainers never fill the mask.
    if maps.t2d is None or maps.kept == targets or not (maps.kept or spec.reduced):
        return
    hint, names = "Take both maps from the run that trained the head.", _names(run, "d2t", "t2d")
    if len(maps.kept) != len(targets):
        message = f"t2d and d2t disagree: t2d marks {len(maps.kept)} tokens, but the draft has {len(targets)}."
        yield Problem(message, hint, tensors=names, expected=len(targets), actual=len(maps.kept))
        return
    index = next(index for index, token in enumerate(targets) if token != maps.kept[index])
    message = f"t2d and d2t disagree: draft token {index} is {maps.kept[index]} by t2d, and {targets[index]} by d2t."
    if sorted(targets) == maps.kept:
        message += " They keep the same tokens in another order."
        hint = "If the head's rows follow the order of d2t, remove t2d."
    yield Problem(message, hint, tensors=names, expected=maps.kept[index], actual=targets[index])
