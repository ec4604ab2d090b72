"""Every rule passes on a valid draft, and each problem gives exactly one finding that names its cause."""

import pytest
import torch

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.rules.catalog import all_rules, rules_for
from testkit.drafts import ATTENTION, DOWN, GATE, IDS, KEPT, OUT, UP, Draft, K, Q, Trap, V, found, only
from testkit.engine_cases import write_target
from tests.rules.test_target import TARGET_CASES

WEIGHTS, BIN, HEAD = "model.safetensors", "pytorch_model.bin", "lm_head.weight"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
YARN = {"rope_type": "yarn", "factor": 4.0}
DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 1e6}


def broken_link(folder):
    (folder / WEIGHTS).symlink_to("gone")


def case(rule, severity, words, change, **options):
    """After `change`, a draft must get one finding from `rule`, with `words` in its message or hint."""
    return pytest.param(rule, severity, words, change, options, id=f"{rule}: {words}")


def error(rule, words, change, **options):
    return case(rule, "error", words, change, **options)


def warning(rule, words, change, **options):
    return case(rule, "warning", words, change, **options)


def wide_mlp(draft):
    """Make the MLP's matrices large enough for the rule untrained to check them."""
    draft.set(hidden_size=128, intermediate_size=1024).put(GATE, 1024, 128).put(UP, 1024, 128).put(DOWN, 128, 1024)
    shapes = {"fc.weight": (128, 384), Q: (64, 256), K: (32, 256), V: (32, 256), OUT: (128, 64), HEAD: (64, 128)}
    for name, shape in (shapes | {name: (128,) for name in draft.tensors if "norm" in name}).items():
        draft.put(name, *shape)


CASES = [
    error("config-missing", "no config.json", lambda d: d.remove("config.json")),
    error("file-unreadable", "broken symbolic link", lambda d: d.remove(WEIGHTS).then(broken_link)),
    error("file-placeholder", "Git LFS", lambda d: d.rewrite(WEIGHTS, lambda _: LFS)),
    error("limit-exceeded", "64 levels", lambda d: d.rewrite("config.json", lambda _: b"[" * 99999)),
    error("unsafe-pickle", "open", lambda d: d.as_bin().tensors.update(x=Trap(d.folder / "made"))),
    error("config-syntax", "comment", lambda d: d.rewrite("config.json", lambda raw: b"// x\n" + raw)),
    warning("duplicate-key", "head_dim", lambda d: d.rewrite("config.json", lambda raw: b'{"head_dim": 8,' + raw[1:])),
    error("not-eagle3", "Medusa", lambda d: d.set(architectures=["MedusaModel"])),
    error("weights-missing", "no weights", lambda d: d.remove(WEIGHTS)),
    error("file-truncated", "with 1,000 bytes missing", lambda d: d.rewrite(WEIGHTS, lambda raw: raw[:-1000])),
    error("file-corrupt", "3 extra bytes", lambda d: d.rewrite(WEIGHTS, lambda raw: raw + b"abc")),
    error("shard-index", "00002-of", lambda d: d.sharded().remove("model-00002-of-00002.safetensors")),
    error("stray-weights", "repeats 15 tensors", lambda d: d.extra_file("old.safetensors")),
    error("config-field", "weights imply hidden_size 64", lambda d: d.unset("hidden_size")),
    error("config-field", "Rename hiden_size", lambda d: d.unset("hidden_size").set(hiden_size=64)),
    error("config-field", 'the string "64"', lambda d: d.set(hidden_size="64")),
    error("config-field", "weights imply num_attention_heads 4", lambda d: d.set(num_attention_heads=0)),
    error("config-field", "weights imply vocab_size 256", lambda d: d.set(vocab_size=None)),
    error("config-field", "weights imply draft_vocab_size 64", lambda d: d.set(draft_vocab_size=-1)),
    error("config-field", f"{IDS}[0] is -1", lambda d: d.ids([-1, 5, 8])),
    error("config-field", "bfloat16", lambda d: d.set(torch_dtype="bf16")),
    error("config-field", "silu", lambda d: d.set(hidden_act="sliu")),
    warning("activation", "Do not just change hidden_act", lambda d: d.set(hidden_act="gelu")),
    error("config-field", "256", lambda d: d.set(num_hidden_layers=10**9)),
    error("config-field", "NaN", lambda d: d.set(rms_norm_eps=float("nan"))),
    error("config-field", "boolean", lambda d: d.set(fc_norm="yes").fc_norms()),
    error("config-field", "an object", lambda d: d.set(eagle_config=[])),
    error("number-type", "change it to 64.", lambda d: d.set(hidden_size=64.0)),
    error("number-type", "change the list's other items too", lambda d: d.ids([1.0, 5.0, 8.0])),
    error("number-type", "change it to 0.0", lambda d: d.set(initializer_range=0)),
    error("contract-version", "fc_norm", lambda d: d.set(fc_norm=True).fc_norms(), contract="v1"),
    warning("near-miss-key", "mean draft_vocab_size", lambda d: d.set(draft_vocab_sze=64)),
    warning(
        "near-miss-key",
        "mean use_aux_hidden_state",
        lambda d: d.set(eagle_config={IDS: [1, 5, 8], "use_aux_hidden_states": True}),
    ),
    warning("near-miss-key", "mean head_dim", lambda d: d.set(haed_dim=16)),
    warning(
        "near-miss-key",
        "Move the key to the top level",
        lambda d: d.set(eagle_config={IDS: [1, 5, 8], "norm_output": True}),
    ),
    warning("local-path", "/data/run", lambda d: d.set(_name_or_path="/data/run")),
    warning("local-path", "C:", lambda d: d.set(_name_or_path="C:\\runs\\1")),
    error("architecture", "MistralForCausalLM", lambda d: d.set(architectures=["MistralForCausalLM"])),
    warning("architecture", "Qwen2ForCausalLMEagle3", lambda d: d.set(architectures=["Qwen2ForCausalLMEagle3"])),
    warning("model-type", "lama", lambda d: d.set(model_type="lama")),
    error("head-counts", "3 does not divide", lambda d: d.set(num_key_value_heads=3).put(K, 48, 128).put(V, 48, 128)),
    error("head-size", "no head_dim", lambda d: d.unset("head_dim").set(num_attention_heads=6), depth="config"),
    warning("head-size", "transformers 5", lambda d: d.set(num_attention_heads=6).put(Q, 96, 128).put(OUT, 64, 96)),
    error("draft-vocab-size", "larger", lambda d: d.set(draft_vocab_size=300), depth="config"),
    error("aux-ids", "distinct", lambda d: d.ids([1, 1, 8])),
    error("config-conflict", "float16", lambda d: d.set(dtype="bfloat16", torch_dtype="float16")),
    error("config-conflict", "number of aux hidden states", lambda d: d.ids([1, 5, 8], [2, 6])),
    error("layer-settings", "2 entries", lambda d: d.set(layer_types=["full_attention"] * 2)),
    error("layer-settings", "no sliding_window", lambda d: d.set(layer_types=["sliding_attention"])),
    warning("ignored-layer-count", "40", lambda d: d.set(architectures=["LlamaForCausalLM"], num_hidden_layers=40)),
    warning("tied-head", "reduced", lambda d: d.set(tie_word_embeddings=True)),
    warning("token-ids", "eos_token_id [2, 256]", lambda d: d.set(eos_token_id=[2, 256])),
    warning("norm-output", "SpecForge", lambda d: d.set(norm_output=True)),
    error("rope-conflict", "10000.0", lambda d: d.set(rope_parameters={"rope_theta": 1e4})),
    error("rope-conflict", "yarn", lambda d: d.set(rope_parameters=DEFAULT_ROPE, rope_scaling=YARN)),
    error(
        "rope-conflict",
        "lost",
        lambda d: d.unset("rope_theta").set(rope_parameters=YARN | {"rope_theta": 1e6}, rope_scaling=YARN),
    ),
    error("rope-settings", "low_freq_factor", lambda d: d.set(rope_scaling={"rope_type": "llama3", "factor": 8.0})),
    error("rope-settings", "no rope_type", lambda d: d.set(rope_scaling={"factor": 8.0})),
    error("rope-settings", "null", lambda d: d.set(rope_theta=None)),
    error("rope-settings", "pairs", lambda d: d.head_dim(15)),
    case("rope-default", "note", "10000", lambda d: d.unset("rope_theta")),
    error("tensor-prefix", "15 tensor names", lambda d: d.prefix("module._orig_mod.")),
    error("tensor-prefix", '"model."', lambda d: d.prefix("model.")),
    warning("tensor-prefix", "vLLM crashes", lambda d: d.prefix("model.", but=(HEAD, "d2t", "t2d"))),
    error("tensor-name", f"to {GATE}", lambda d: d.replace("gate_proj", "w1")),
    error("tensor-name", "Rename the others", lambda d: d.replace("midlayer", "decoder")),
    error("tensor-name", "midlayer.N", lambda d: d.replace("midlayer", "midlayer.0")),
    error("tensor-name", "twice", lambda d: d.put("layers.0.hidden_norm.weight", 64)),
    error("weights-imply", "the weights imply head_dim 32", lambda d: d.head_dim(32).unset("head_dim")),
    error("weights-imply", "imply num_key_value_heads 2", lambda d: d.set(num_key_value_heads=3)),
    error("weights-imply", "imply num_attention_heads 4", lambda d: d.set(num_attention_heads=8)),
    error(
        "tensor-shape",
        "set eagle_config.num_aux_hidden_states to 3",
        lambda d: d.ids().set(eagle_config={"num_aux_hidden_states": 4}),
    ),
    error("weights-imply", "imply hidden_size 64", lambda d: d.set(hidden_size=128)),
    error("weights-imply", "imply hidden_size 64.", lambda d: d.set(hidden_size=32).unset("head_dim")),
    error("weights-imply", "imply intermediate_size 96", lambda d: d.set(intermediate_size=128)),
    error("weights-imply", "imply draft_vocab_size 64", lambda d: d.set(draft_vocab_size=300)),
    error("weights-imply", "imply num_hidden_layers 1", lambda d: d.set(num_hidden_layers=12)),
    error("weights-imply", "imply num_hidden_layers 2", lambda d: d.second_layer().set(num_hidden_layers=1)),
    error("weights-imply", "imply kv_lora_rank 20", lambda d: d.mla().set(kv_lora_rank=16)),
    error("flag-mismatch", "fc_norm is not set", lambda d: d.fc_norms()),
    error("flag-mismatch", "input_norm.weight is missing", lambda d: d.set(norm_before_fc=True)),
    error("flag-mismatch", "attention_bias is not set", lambda d: d.biases(Q, K, V)),
    error("flag-mismatch", "mlp_bias is true", lambda d: d.set(mlp_bias=True)),
    error("flag-mismatch", "does not select Qwen3", lambda d: d.qk_norms()),
    error(
        "flag-mismatch",
        "Use LlamaForCausalLMEagle3 in architectures",
        lambda d: d.set(architectures=["Qwen3ForCausalLM"]),
    ),
    error("flag-mismatch", "selects MLA", lambda d: d.set(architectures=["Eagle3DeepseekV2ForCausalLM"])),
    error("tensor-missing", f"{Q} and {UP} are missing", lambda d: d.drop(Q, UP)),
    error("tensor-missing", "fc_norm.1.weight", lambda d: d.set(fc_norm=True).fc_norms().drop("fc_norm.1.weight")),
    error("tensor-missing", "embed_tokens", lambda d: d.narrow().drop("embed_tokens.weight")),
    warning("tensor-unexpected", "verifier_norm.weight", lambda d: d.put("verifier_norm.weight", 64)),
    error("tensor-unexpected", "lm_head.bias", lambda d: d.biases(HEAD)),
    error(
        "tensor-shape",
        "[num_attention_heads × head_dim, 2 × hidden_size] = [64, 128]",
        lambda d: d.put(Q, 64, 64).put(K, 32, 64).put(V, 32, 64),
    ),
    error("tensor-shape", "transposed", lambda d: d.put(DOWN, 96, 64)),
    error("tensor-shape", "imply num_aux_hidden_states 3", lambda d: d.ids([1, 3, 5, 8])),
    error("tensor-shape", "imply vocab_size 256", lambda d: d.set(vocab_size=128)),
    error("tensor-dtype", "int8", lambda d: d.change(Q, lambda t: t.to(torch.int8))),
    warning("tensor-dtype", "float32", lambda d: d.change(Q, lambda t: t.float())),
    error("fp8-scales", "no weight_scale", lambda d: d.fp8().drop(f"{Q}_scale")),
    error("fp8-scales", "does not fit", lambda d: d.fp8(scale_shape=(7,))),
    error("quantisation-config", "no quantization_config", lambda d: d.fp8().unset("quantization_config")),
    error("packed-scales", "is missing", lambda d: d.integers().drop(f"{Q}_scale")),
    warning("unused-scales", "no quantised", lambda d: d.put(f"{ATTENTION}q_proj.weight_scale", torch.ones(1))),
    error("map-missing", "64 of 256", lambda d: d.drop("d2t", "t2d")),
    error("map-dtype", "bfloat16", lambda d: d.change("d2t", lambda t: t.bfloat16())),
    error("map-dtype", "mask", lambda d: d.change("t2d", lambda t: t.cumsum(0))),
    error("map-placeholder", "all zeros", lambda d: d.keep(torch.arange(64))),
    error("map-placeholder", "never filled", lambda d: d.poke("d2t", ..., 0).poke("t2d", ..., True)),
    error("map-placeholder", "all false", lambda d: d.poke("t2d", ..., False)),
    error("map-absolute", "absolute", lambda d: d.put("d2t", KEPT.clone())),
    error("map-absolute", "offsets", lambda d: d.put("d2t", KEPT.clone()).drop("t2d")),
    warning("map-absolute", "may contain", lambda d: d.put("d2t", torch.arange(64) * 2).drop("t2d")),
    error("map-range", "63, which becomes 256", lambda d: d.poke("d2t", 63, 193)),
    error("map-range", "becomes -1", lambda d: d.poke("d2t", 0, -1)),
    error("map-duplicates", "tokens 3 and 4", lambda d: d.poke("d2t", 3, 1)),
    warning("map-padded", "ids 0 to 39", lambda d: d.keep(torch.cat([torch.arange(40), torch.arange(24) * 3 + 99]))),
    error("map-agreement", "marks 65", lambda d: d.poke("t2d", 255, True)),
    error("map-agreement", "a different order", lambda d: d.keep(KEPT.flip(0))),
    error(
        "non-finite",
        "2 NaN values out of 12,288. The first is at index [3, 5]",
        lambda d: d.poke("fc.weight", (slice(3, 5), 5), torch.nan),
    ),
    error("non-finite", "1 infinite value", lambda d: d.poke("norm.weight", 0, -torch.inf)),
    error("all-zero", HEAD, lambda d: d.poke(HEAD, ..., -0.0)),
    warning("float16-overflow", "[0, 1]", lambda d: d.poke(HEAD, (0, 1), -65536)),
    error("scale-values", "negative", lambda d: d.fp8().poke(f"{Q}_scale", ..., -1)),
    error("parameter-count", "both counts include t2d", lambda d: d.drop("t2d"), expect_parameters=55_872),
    error("tensor-name", f"to {HEAD}", lambda d: d.full_vocab().replace("lm_head", "output")),
    warning("unused-fc", "never used", lambda d: d.set(eagle_config={"use_aux_hidden_state": False})),
    error(
        "weights-imply",
        "num_attention_heads 4 or num_key_value_heads 4",
        lambda d: d.unset("head_dim").set(num_attention_heads=8),
    ),
    error("weights-imply", "imply num_attention_heads 4.", lambda d: d.unset("head_dim").set(num_attention_heads=3)),
    error("config-field", "imply num_attention_heads 4", lambda d: d.unset("head_dim", "num_attention_heads")),
    error("config-field", "imply num_hidden_layers 1", lambda d: d.unset("num_hidden_layers")),
    error("config-field", 'set architectures to ["LlamaFor', lambda d: d.set(architectures="LlamaForCausalLMEagle3")),
    error("weights-imply", "not set and defaults to 128", lambda d: d.unset("head_dim").set(model_type="qwen3")),
    error(
        "weights-imply",
        "num_aux_hidden_states 4",
        lambda d: d.set(fc_norm=True).fc_norms().put("fc_norm.3.weight", 64).put("fc.weight", 64, 256),
    ),
    error(
        "tensor-shape",
        "wrong in the same way",
        lambda d: [d.change(name, lambda t: t.T.contiguous()) for name in (Q, K, V, GATE, UP, DOWN)],
    ),
    error(
        "tensor-shape", "imply vocab_size 256.", lambda d: d.full_vocab().unset("draft_vocab_size").set(vocab_size=100)
    ),
    error("tensor-shape", "target_hidden_size 64", lambda d: d.set(target_hidden_size=32)),
    error("tensor-shape", "imply draft_vocab_size 256", lambda d: d.full_vocab().set(draft_vocab_size=50)),
    error("tensor-shape", "set vocab_size to 256", lambda d: d.set(vocab_size=40), expect_parameters=55_872),
    error("config-conflict", "torch_dtype", lambda d: d.set(dtype="float16")),
    error(
        "rope-conflict", "linear", lambda d: d.set(rope_parameters={"type": "linear", "factor": 2}, rope_scaling=YARN)
    ),
    error("map-dtype", "t2d contains", lambda d: d.change("d2t", torch.Tensor.half).change("t2d", torch.Tensor.half)),
    error(
        "non-finite", "5 more tensors", lambda d: [d.poke(name, ..., torch.nan) for name in (Q, K, V, GATE, UP, DOWN)]
    ),
    warning("untrained", f"Part of the draft looks untrained: {GATE}, {UP} and {DOWN} are indistinguishable", wide_mlp),
    error("weight-scale", "float16 bytes", lambda d: d.change(UP, lambda t: (t / 8).half().view(t.dtype))),
    warning("weight-scale", UP, lambda d: d.change(UP, lambda t: t * 2000)),
    error("norm-values", "norm.weight", lambda d: d.change("norm.weight", lambda t: t - 1)),
    warning("copied-tensor", f"{V} is an exact copy of {K}", lambda d: d.put(V, d.tensors[K].clone())),
    error(
        "zero-stretch",
        "50%",
        lambda d: (
            d.set(intermediate_size=8192)
            .put(GATE, 8192, 64)
            .put(UP, 8192, 64)
            .put(DOWN, 64, 8192)
            .poke(UP, slice(4096), 0)
        ),
    ),
    error("scale-values", "inverted", lambda d: d.fp8().poke(f"{Q}_scale", ..., 1e30)),
    error("scale-values", "never calibrated", lambda d: d.fp8().poke(Q, (0, 0), 448).poke(f"{Q}_scale", ..., 1)),
    warning("scale-values", "inverted", lambda d: d.fp8().poke(f"{Q}_scale", ..., 64)),
    error("quantisation-config", "static", lambda d: d.fp8(activation_scheme="static")),
    error("quantisation-config", "ignored_layers", lambda d: d.fp8(ignored_layers=[f"{ATTENTION}q_proj"])),
    error("quantisation-config", "no weight is", lambda d: d.set(quantization_config={"quant_method": "awq"})),
    error("fp8-scales", "weight_block_size", lambda d: d.fp8(Q, (2, 4)).fp8(K, (1, 4))),
    error(
        "fp8-scales",
        "one value",
        lambda d: d.fp8(activation_scheme="static").put(f"{ATTENTION}q_proj.input_scale", torch.ones(7)),
    ),
    error(
        "file-checksum", "fc.weight", lambda d: d.as_bin().rewrite(BIN, lambda raw: raw[:9000] + bytes(9) + raw[9009:])
    ),
    error("file-corrupt", "1 extra byte", lambda d: d.rewrite(WEIGHTS, lambda raw: raw[:2000] + b"\r" + raw[2000:])),
    warning("file-corrupt", "protocol 4", lambda d: d.as_bin(pickle_protocol=4)),
    error("file-truncated", "at least 5", lambda d: d.as_bin().rewrite(BIN, lambda raw: raw[:60_000])),
    error("stray-weights", "tokenizer.bin", lambda d: d.as_bin().then(lambda f: (f / "tokenizer.bin").write_text("x"))),
    error("aux-ids", "empty", lambda d: d.set(eagle_config={IDS: []})),
    error(
        "config-field", "are missing", lambda d: setattr(d, "config", {"error": "Invalid credentials", "rope_theta": 5})
    ),
    error("tensor-missing", "Store zeros", lambda d: d.set(attention_bias=True).biases(Q, K, V)),
    error(
        "forward-pass", "every token", lambda d: d.poke(HEAD, ..., d.tensors[HEAD][0].clone()), ignore=["weight-scale"]
    ),
    error(
        "forward-pass",
        "not finite in float16",
        lambda d: d.cast(torch.float16).poke("fc.weight", ..., 6e4),
        ignore=["weight-scale"],
    ),
]


@pytest.mark.parametrize(("rule", "severity", "words", "change", "options"), CASES)
def test_one_cause_gives_one_finding(draft, rule, severity, words, change, options):
    change(draft)
    report = draft.validate(**{"depth": "forward"} | options)
    finding = only(report.model_copy(update={"findings": [f for f in report.findings if f.engine is None]}))
    assert (finding.rule, finding.severity) == (rule, severity)
    assert words in f"{finding.message} {finding.hint}"
    assert finding.hint
    assert report.ok == (severity != "error")
    assert rule not in report.passed


@pytest.fixture(scope="module")
def valid_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("valid")
    (folder / "profile.json").write_text('{"properties": {"hidden_size": {"const": 64}}}')
    draft = Draft(folder / "draft")
    total = sum(tensor.numel() for tensor in draft.tensors.values())
    pins = {"contract": "v1", "profile": folder / "profile.json", "expect_parameters": total}
    return draft.validate(depth="forward", target=write_target(folder / "target"), tp=2, **pins)


# These rules need larger matrices, a serving command, a GGUF, a model card or a training state. The tests of those
# subjects show that they pass.
RULES = all_rules()
EAGLE3_RULES = rules_for(EAGLE3)
CARD_AND_STATE_RULES = {name for name, rule in EAGLE3_RULES.items() if rule.family.name in ("card", "training")}
NEED_OTHER_INPUTS = {"untrained", "head-mismatch", "serving-command", "gguf-tokenizer", *CARD_AND_STATE_RULES}


@pytest.mark.parametrize("rule", sorted({*EAGLE3_RULES} - NEED_OTHER_INPUTS))
def test_rule_passes_on_a_valid_draft(valid_report, rule):
    assert rule in valid_report.passed


def test_every_rule_has_a_failing_case():
    tested_elsewhere = {
        "profile-mismatch",
        "head-mismatch",
        "serving-command",
        "gguf-tokenizer",
        "embedding-copy",
        "target-cache",
        *CARD_AND_STATE_RULES,
        *(rule for rule, *_ in TARGET_CASES),
    }
    assert {case.values[0] for case in CASES} | tested_elsewhere == set(EAGLE3_RULES)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_rule_documents_what_it_checks_why_and_how_to_fix_it(rule):
    assert all(rule.sections)
    summary = rule.sections[0].split(". ")[0]
    assert summary.startswith("Checks that ")
    assert len(summary) <= 100  # it must fit in the table of rules
    assert set(rule.after) <= {*RULES, *(other.family.name for other in RULES.values())}


def test_hint_leads_with_an_upgrade_if_a_later_release_serves_the_draft(draft, target):
    report = draft.set(fc_norm=True).fc_norms().validate(target=target, engines=["vllm@0.11.0"])
    upgrade, _, alternative = only(report).hint.partition("If you cannot upgrade, ")
    assert upgrade.startswith(f"Upgrade to vLLM {report.engines['vllm@0.11.0'].works_from},")
    assert alternative.startswith("use another engine")


def test_each_of_an_engines_reasons_gets_its_own_sentence(draft, target):
    draft.set(norm_before_residual=True, norm_output=True, speculators_version="0.1")
    report = draft.validate(target=target, engines=["sglang@0.5.4"])
    first, second = (reason.removeprefix("SGLang ") for reason in report.engines["sglang@0.5.4"].reasons)
    effect = "SGLang 0.5.4 would silently run this draft wrongly."
    assert only(report).message == f"{effect} It {first}. SGLang also {second}."


def test_one_run_reports_every_independent_problem(draft):
    draft.set(rms_norm_eps="small", intermediate_size=128, num_key_value_heads=4, rope_parameters={"rope_theta": 5.0})
    draft.drop("norm.weight").poke("d2t", 9, 999).poke(Q, (0, 0), torch.nan).prefix("module.")
    expected = ["config-field", "rope-conflict", "tensor-prefix", "tensor-missing", "weights-imply"]
    assert found(draft.validate()) == [*expected, "weights-imply", "map-range", "non-finite"]


def test_finding_has_its_location_and_values(draft):
    finding = only(draft.set(head_dim=8).validate())
    lines = (draft.folder / "config.json").read_text().splitlines()
    assert lines[finding.line - 1] == '  "head_dim": 8,'
    assert (finding.file, finding.pointer, finding.expected, finding.actual) == ("config.json", "/head_dim", "16", "8")
    assert finding.tensors == [Q, K, V, OUT]


def test_overflow_is_an_error_if_the_config_says_float16(draft):
    assert found(draft.set(torch_dtype="float16").poke(HEAD, (0, 0), 1e5).validate(), "error") == ["float16-overflow"]


def test_forward_pass_is_skipped_for_a_broken_draft(draft):
    report = draft.drop(Q).validate(depth="forward")
    assert report.forward is None
    assert {skip.rule: skip.reason for skip in report.skipped}["forward-pass"] == "tensor-missing failed"
