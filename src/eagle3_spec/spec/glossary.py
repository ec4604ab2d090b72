"""The words that reports use. `explain` answers from here, and the docs' glossary is generated from it."""

import re

TERMS = {
    "acceptance": "How many of the draft's tokens the target keeps. The acceptance length is the mean number of "
    "tokens that one pass of the target yields, so 1 means that the draft does not help at all.",
    "aux layer ids": "The numbers that stand for the taps in a config. vLLM reads the top-level list, whose ids are "
    "the taps. SGLang reads the list in eagle_config, and for most targets adds one to each id.",
    "aux states": "The target's hidden states at the taps, usually three. fc joins them into the draft's first input.",
    "contract": "What a config must meet. v1 is the classic draft, with one Llama layer and three aux states. v2 adds "
    "further norms, more layers, MLA and the top-level ids.",
    "d2t": "The vocabulary map from the draft's tokens to the target's. It holds offsets: row i of the head stands "
    "for the target's token i + d2t[i].",
    "depth": "How far a validation goes: config, structure (names, shapes and maps), values (every weight) or forward "
    "(a pass in torch). Each includes those before it.",
    "dialect": "The conventions of the trainer that wrote a draft: its keys, its tensor names and its numbering of "
    "taps.",
    "draft": "The small model that proposes the next tokens, which the target then verifies in one pass. A broken "
    "draft makes serving slow, but does not change the text.",
    "draft vocabulary": "The tokens that the draft can propose, usually the target's 32,000 most frequent. The head "
    "has one row for each.",
    "engine": "A server that runs a target with its draft: SGLang, vLLM, TensorRT-LLM or llama.cpp.",
    "fc": "The matrix that reduces the joined aux states to the draft's width.",
    "finding": "One cause, with its place and its mend. An error means broken, a warning may well go wrong, and a "
    "note is worth knowing.",
    "head": "The matrix lm_head, which turns the draft's state into a score for each token of the draft vocabulary.",
    "layout": "Where a config keeps its settings. The flat layout has them at the top level. The speculators layout "
    "nests them in transformer_layer_config, which SGLang does not read.",
    "lone config": "A config file that is given without weights. It can be checked at depth config only.",
    "MLA": "Multi-head latent attention, as in DeepSeek and Kimi. A draft for such a target may have plain attention.",
    "profile": "A JSON Schema that pins the config values and the parameter count of one model.",
    "RoPE": "The rotary position embedding. Its base and its scaling leave no trace in the weights, so a draft that "
    "is served with other values than those it was trained with degrades in silence.",
    "run folder": "A training run's folder, with one subfolder for each checkpoint, such as epoch_2 or checkpoint-500.",
    "t2d": "The vocabulary map that marks which of the target's tokens the draft can propose. Only training uses it.",
    "tap": "A place where the draft reads the target. Tap t is the target's hidden state after t layers. The default "
    "taps for N layers are 2, N // 2 and N − 3.",
    "target": "The large model that the draft is trained for, and that verifies its tokens. speculators calls it the "
    "verifier.",
    "tensor parallelism": "Splitting each matrix over several GPUs. The engines split the draft as they split the "
    "target.",
    "verdict": "What an engine does with a draft: ok, fails (it raises), degrades (it runs, but silently not as the "
    "draft was trained) or unknown.",
}
DIFF_FINDINGS = {
    "diff-stale-head": "B has a new vocabulary map under A's head, so its rows stand for other tokens than they were "
    "trained for. An error, or a warning if the rows have since moved a long way.",
    "diff-rope-lost": "B's config lacks A's RoPE scaling or base. An error if the weights are the same, else a "
    "warning.",
    "diff-setting-lost": "B's config lacks another setting that no tensor shows, such as norm_output. An error if the "
    "weights are the same, else a warning.",
    "diff-setting-changed": "Any other setting has another value in B. A warning, or a note for the dtype.",
    "diff-taps-lost": "B lists no aux layer ids, and A's are not the default. An error if the weights are the same, "
    "else a warning. Also a warning if B has lost only the list that one engine reads.",
    "diff-taps-changed": "B has other taps than A. An error if the weights are the same, else a warning.",
    "diff-taps-undecided": "The two configs spell their taps differently, and only the target shows whether they "
    "agree. A note.",
    "diff-nothing-learnt": "B is saved as A is, and no tensor has moved by 0.001%. A warning.",
    "diff-new-error": "validate finds an error in B that it does not find in A. An error.",
    "diff-tensor-lost": "B was made from A, but lacks one of its tensors. An error, or a warning for the "
    "embedding table, which is often a copy of the target's.",
    "diff-tensor-zeroed": "A tensor is all zeros in B, but not in A. An error.",
    "diff-tensors-swapped": "B holds one of A's tensors under the name of another. An error.",
    "diff-tensor-reordered": "B holds a tensor's values in another order, as after a transpose or a permutation. An "
    "error, unless the head's rows moved with the vocabulary map, or the blocks of fc with the order of the taps.",
    "diff-tensor-replaced": "B was made from A, but one tensor changed far more than the others. An error if a norm "
    "was reset to ones, or if the others were only rounded and this one changed by over 50% while it changed its type "
    "or kept its norm. Otherwise a warning.",
    "diff-not-finite": "One draft has NaN or infinite values where the other does not. An error.",
}
_ALIASES = {"verifier": "target", "tp": "tensor parallelism", "lm head": "head", "vocabulary map": "d2t"}
_ALIASES |= {"acceptance length": "acceptance", "aux id": "aux layer ids", "aux hidden state": "aux states"}


def _key(word: str) -> str:
    return re.sub(r"[-_ ]+", " ", word.strip().lower()).removesuffix("s")


def look_up(word: str) -> tuple[str, str] | None:
    """The term and its meaning, whatever the word's case, number or hyphens."""
    entries = {_key(term): (term, meaning) for term, meaning in (TERMS | DIFF_FINDINGS).items()}
    return entries.get(_key(_ALIASES.get(_key(word), word)))
