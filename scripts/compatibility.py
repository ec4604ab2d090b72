"""Generate the compatibility table, by validating the test drafts for each engine."""

import tempfile
from pathlib import Path

from eagle3_spec import InvalidCheckpointError, fix_checkpoint, validate_checkpoint
from eagle3_spec.engines import engine_for
from eagle3_spec.render.markup import table
from testkit.engine_cases import CASES, ENGINES, write_target

ROWS = {
    "good": "A plain one-layer draft",
    "aux_ids_eagle_config": "Other taps, ids in `eagle_config` only",
    "aux_ids_top_level": "Other taps, ids at the top level only",
    "aux_ids_both_same": "Other taps, the same ids in both keys",
    "ids_in_each_spelling": "Other taps, ids in both keys, each in its engine's numbering",
    "aux4_eagle_config": "Four taps, ids in `eagle_config`",
    "speculators_plain": "A speculators config, with other taps and `norm_output`",
    "arch_Eagle3Llama": "`Eagle3LlamaForCausalLM`",
    "original_layout": "The original EAGLE format, with the target's layer count",
    "layers0_names": "`layers.0` names",
    "prefix_model_hf_style": "A `model.` prefix",
    "fused_qkv": "A fused `qkv_proj`",
    "target_norm_kept": "A target's tensor that only training uses",
    "full_vocab_with_d2t": "The full vocabulary, with `d2t`",
    "draft_vocab_absent_full": "The full vocabulary, without `draft_vocab_size`",
    "no_head": "No `lm_head`, with an integer `draft_vocab_size`",
    "tie_embeddings": "`tie_word_embeddings` with a stored `lm_head`",
    "embed_own": "An embedding table that differs from the target's",
    "two_layers": "Two layers",
    "fc_norm": "`fc_norm`",
    "norm_before_fc": "`norm_before_fc`",
    "norm_output": "`norm_output`",
    "norm_before_residual": "`norm_before_residual`",
    "qwen3_class": "Qwen3's query and key norms",
    "attn_bias_with_flag": "Attention biases",
    "heads_do_not_divide": "Heads that do not divide `hidden_size`",
    "rope_parameters": "RoPE in `rope_parameters` only",
    "rope_dynamic": "Dynamic RoPE",
    "rope_yarn_mscales": "YaRN with `mscale` and `mscale_all_dim`",
    "rope_partial_nested": "Partial rotary in `rope_parameters` only",
    "fp16_weights": "float16, for a bfloat16 target",
    "max_position_small": "A shorter context than the target's",
    "head_dim_omitted": "A missing `head_dim`",
    "d2t_absolute": "Absolute ids in `d2t`",
    "missing_q_proj": "A missing weight",
    "nan_weights": "A NaN",
}


def cell(draft: Path, target: Path, engine: str) -> str:
    verdict = validate_checkpoint(draft, target=target, engines=[engine], ignore=["engines"]).engines[engine]
    word = f'<span class="{verdict.verdict}">{verdict.verdict}</span>'  # docs/extra.css colours the cell by this class
    if verdict.verdict in ("ok", "unknown"):
        return word
    if verdict.flags_mend:
        return f"{word}, *use launch*"
    try:
        fix_checkpoint(draft, draft.with_name("out"), target, [engine], dry_run=True)
    except InvalidCheckpointError:
        return word
    return f"{word}, *use fix*"


def compatibility_table() -> str:
    header = [engine.label + ("" if engine.evidence == "run" else " (not run)") for engine in map(engine_for, ENGINES)]
    with tempfile.TemporaryDirectory() as scratch:
        target = write_target(Path(scratch, "target"))
        rows = []
        for name, words in ROWS.items():
            draft = CASES[name].write(Path(scratch, name))
            rows.append([words, *(cell(draft, target, key) for key in ENGINES)])
    return table(["Draft", *header], rows)
