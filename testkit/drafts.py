"""Build small drafts for the tests.

The shapes are written out here instead of taken from the package, so that the tests check the package's tensor table.
"""

import copy
import json
import shutil
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file

from eagle3_spec import CannotCheckError, validate_checkpoint
from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.spec.tensors.table import usual_tensors
from testkit import DATA

GOLDEN = DATA / "golden"
IDS = "eagle_aux_hidden_state_layer_ids"
ATTENTION = "midlayer.self_attn."
Q, K, V, OUT = (f"{ATTENTION}{letter}_proj.weight" for letter in "qkvo")
GATE, UP, DOWN = (f"midlayer.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))

CONFIG = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 256,
    "draft_vocab_size": 64,
    "rope_theta": 1000000.0,
    "rms_norm_eps": 1e-05,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "eagle_config": {IDS: [1, 5, 8]},
}
SHAPES = {
    "fc.weight": (64, 192),
    Q: (64, 128),
    K: (32, 128),
    V: (32, 128),
    OUT: (64, 64),
    GATE: (96, 64),
    UP: (96, 64),
    DOWN: (64, 96),
    "midlayer.input_layernorm.weight": (64,),
    "midlayer.hidden_norm.weight": (64,),
    "midlayer.post_attention_layernorm.weight": (64,),
    "norm.weight": (64,),
    "lm_head.weight": (64, 64),
}
# The target tokens in the draft's reduced vocabulary: the lowest ids, then every fifth id.
KEPT = torch.cat([torch.arange(24), torch.arange(40) * 5 + 30])
MLA = {"q_lora_rank": 24, "kv_lora_rank": 20, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}


def weight(name, *shape):
    """Return random bfloat16 values of a realistic size. The same name always gives the same values."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return (1 + values / 4 if "norm" in name else values / shape[-1] ** 0.5).bfloat16()


def two_of_four(tensor):
    """Prune a matrix to 2:4 sparsity."""
    groups = tensor.view(-1, 4)
    return groups.scatter(1, groups.abs().argsort(1)[:, :2], 0).view(tensor.shape)


class Draft:
    """A builder that starts as a valid one-layer draft.

    The methods change the draft and return it, so calls can be chained. `save` and `validate` write it to the folder.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self.config = copy.deepcopy(CONFIG)
        self.tensors = {name: weight(name, *shape) for name, shape in SHAPES.items()}
        self.saver = lambda folder, tensors: save_file(tensors, folder / "model.safetensors")
        self.edits = []
        self.keep(KEPT)

    def set(self, **values):
        self.config.update(values)
        return self

    def unset(self, *keys):
        self.config = {key: value for key, value in self.config.items() if key not in keys}
        return self

    def ids(self, nested=None, top=None):
        """Replace the aux layer ids in eagle_config and at the top level. Without arguments, remove both."""
        self.unset("eagle_config", IDS)
        return self.set(**({"eagle_config": {IDS: nested}} if nested else {}), **({IDS: top} if top else {}))

    def put(self, name, *value):
        """Store a tensor. Give either the tensor, or a shape to fill with seeded random values."""
        self.tensors[name] = value[0] if torch.is_tensor(value[0]) else weight(name, *value)
        return self

    def change(self, name, function):
        """Replace a tensor with the result of calling the function on it."""
        return self.put(name, function(self.tensors[name].clone()))

    def trained(self, but=()):
        """Add a small update to every weight except those in `but`, as further training would."""
        for name, tensor in self.tensors.items():
            if tensor.is_floating_point() and name not in but:
                self.put(name, tensor + len(name) / 500 * weight(f"step {name}", *tensor.shape))
        return self

    def poke(self, name, index, value):
        """Overwrite part of a tensor."""
        self.tensors[name][index] = value
        return self

    def drop(self, *names):
        for name in names:
            del self.tensors[name]
        return self

    def rename(self, function):
        self.tensors = {function(name): tensor for name, tensor in self.tensors.items()}
        return self

    def replace(self, old, new):
        """Replace a substring in every tensor name."""
        return self.rename(lambda name: name.replace(old, new))

    def prefix(self, text, but=()):
        return self.rename(lambda name: name if name in but else text + name)

    def cast(self, dtype):
        self.tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in self.tensors.items()}
        return self.set(torch_dtype=str(dtype).removeprefix("torch."))

    def keep(self, tokens):
        """Store the d2t and t2d that select these target tokens."""
        mask = torch.zeros(256, dtype=torch.bool).index_fill(0, tokens, True)
        return self.put("d2t", tokens - torch.arange(len(tokens))).put("t2d", mask)

    def full_vocab(self, maps=False):
        self.set(draft_vocab_size=256).put("lm_head.weight", 256, 64)
        return self.keep(torch.arange(256)) if maps else self.drop("d2t", "t2d")

    def embedding(self):
        return self.put("embed_tokens.weight", 256, 64)

    def head_dim(self, width):
        self.put(Q, 4 * width, 128).put(K, 2 * width, 128).put(V, 2 * width, 128).put(OUT, 64, 4 * width)
        return self.set(head_dim=width)

    def narrow(self):
        """Make the draft's hidden size smaller than the target's, which becomes 80."""
        return self.set(target_hidden_size=80).put("fc.weight", 64, 240).embedding()

    def fc_norms(self, names=("fc_norm.0", "fc_norm.1", "fc_norm.2")):
        for name in names:
            self.put(f"{name}.weight", 64)
        return self

    def biases(self, *weights):
        for name in weights:
            self.put(name.replace("weight", "bias"), len(self.tensors[name]))
        return self

    def qk_norms(self):
        return self.put(f"{ATTENTION}q_norm.weight", 16).put(f"{ATTENTION}k_norm.weight", 16)

    def fuse(self, name, *parts):
        """Replace several matrices with their concatenation."""
        return self.put(name, torch.cat([self.tensors[part] for part in parts])).drop(*parts)

    def second_layer(self, norms=("input_layernorm",)):
        """Add a second decoder layer, with these input norms."""
        for name, shape in SHAPES.items():
            if name.startswith("midlayer") and (len(shape) == 2 or "post" in name or name.split(".")[1] in norms):
                self.put(name.replace("midlayer", "layers.1"), *((shape[0], 64) if name in (Q, K, V) else shape))
        return self.replace("midlayer", "layers.0").set(num_hidden_layers=2)

    def mla(self, query_rank=24):
        """Replace the attention with MLA."""
        self.drop(Q, K, V).unset("head_dim").put(OUT, 64, 40)
        shapes = {"kv_a_proj_with_mqa": (28, 128), "kv_a_layernorm": (20,), "kv_b_proj": (88, 20)}
        ranked = {"q_a_proj": (24, 128), "q_a_layernorm": (24,), "q_b_proj": (80, 24)}
        for name, shape in (shapes | (ranked if query_rank else {"q_proj": (80, 128)})).items():
            self.put(f"{ATTENTION}{name}.weight", *shape)
        settings = MLA | {"q_lora_rank": query_rank, "num_key_value_heads": 4}
        return self.set(architectures=["Eagle3DeepseekV2ForCausalLM"], model_type="kimi_k2", **settings)

    def fp8(self, name=Q, scale_shape=(), suffix="weight_scale", **settings):
        """Quantise one matrix to FP8, and list the layer's unquantised matrices under ignored_layers."""
        self.change(name, lambda tensor: (tensor.float() * 64).to(torch.float8_e4m3fn))
        self.put(name.replace("weight", suffix), torch.full(scale_shape, 1 / 64))
        plain = [matrix for matrix in self.layer_matrices() if self.tensors[matrix].dtype != torch.float8_e4m3fn]
        config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
        ignored = {"ignored_layers": [matrix.removesuffix(".weight") for matrix in plain]}
        return self.set(quantization_config=config | ignored | settings)

    def fp8_layer(self, ignored=("model.fc", "lm_head")):
        """Quantise every matrix in the layer to FP8, as real quantisers do."""
        for name in self.layer_matrices():
            self.fp8(name, activation_scheme="dynamic", ignored_layers=list(ignored))
        return self

    def integers(self, *names, bits=4, group=16, **settings):
        """Quantise to INT4 or INT8, packed as in compressed-tensors: lowest bits first, offset by half the range."""
        for name in names or self.layer_matrices():
            matrix = self.tensors.pop(name)
            groups = matrix.float().unflatten(1, (-1, group or matrix.shape[1]))
            scale = (groups.abs().amax(2) / (2 ** (bits - 1) - 1)).bfloat16().clamp_min(1e-8)
            levels = ((groups / scale[..., None]).round().flatten(1) + 2 ** (bits - 1)).to(torch.uint8)
            packed = levels[:, ::2] | levels[:, 1::2] << 4 if bits == 4 else levels
            self.put(f"{name}_packed", packed.contiguous().view(torch.int32)).put(f"{name}_scale", scale)
            self.put(f"{name}_shape", torch.tensor(matrix.shape))
        weights = {"num_bits": bits, "type": "int", "strategy": "group" if group else "channel", "group_size": group}
        scheme = {"targets": settings.pop("targets", ["Linear"]), "weights": weights}
        config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": scheme}}
        return self.set(quantization_config=config | {"ignore": ["model.fc", "lm_head"]} | settings)

    def nvfp4(self, *names, ignore=("fc", "lm_head")):
        """Quantise to NVFP4, in ModelOpt's format."""
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        for name in names or self.layer_matrices():
            groups = self.tensors[name].float().unflatten(1, (-1, 16))
            tensor_scale = groups.abs().max() / (6 * 448)
            scale = (groups.abs().amax(2) / 6 / tensor_scale).clamp_min(2**-9).to(torch.float8_e4m3fn)
            scaled = (groups / (scale.float() * tensor_scale)[..., None]).flatten(1)
            codes = ((scaled.abs()[..., None] - magnitudes).abs().argmin(2) + 8 * (scaled < 0)).to(torch.uint8)
            self.put(name, codes[:, ::2] | codes[:, 1::2] << 4).put(f"{name}_scale", scale)
            self.put(f"{name}_scale_2", tensor_scale).put(name.replace("weight", "input_scale"), torch.tensor(1.0))
        settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": list(ignore)}
        return self.set(quantization_config=settings)

    def layer_matrices(self):
        return [name for name, tensor in self.tensors.items() if "midlayer" in name and tensor.ndim == 2]

    def automodel(self, **changes):
        """Use NeMo Automodel's format: the target's layer count, and `model.` before every weight but lm_head."""
        keys = {"attn_implementation": "eager", "parallel_drafting": False, "fc_norm": False, "norm_output": False}
        self.ids().set(architectures=["LlamaEagle3DraftModel"], num_hidden_layers=12, **keys | changes)
        return self.replace("midlayer", "layers.0").prefix("model.", but=("lm_head.weight", "d2t", "t2d"))

    def deepspec(self):
        """Use DeepSpec's format: a Qwen3 layer, five taps and the full vocabulary."""
        self.ids().full_vocab().embedding().qk_norms().put("fc.weight", 64, 320).unset("draft_vocab_size")
        self.set(architectures=["Qwen3Eagle3Model"], model_type="qwen3", target_layer_ids=[1, 3, 5, 7, 9], ttt_length=7)
        return self.replace("midlayer", "layers.0")

    def speculators(self, **settings):
        """Use the speculators config format."""
        layer = self.unset("architectures", "eagle_config").set(hidden_act="silu").config
        self.config = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                "default_proposal_method": "greedy",
                "verifier": {"name_or_path": "org/target", "architectures": ["LlamaForCausalLM"]},
            },
            "draft_vocab_size": layer.pop("draft_vocab_size"),
            "torch_dtype": layer.pop("torch_dtype"),
            "transformer_layer_config": layer,
            **settings,
        }
        return self.replace("midlayer", "layers.0")

    def built_from(self, config):
        """Use this config, with the tensors that a trainer would save for it. Its vocabulary must have 256 tokens."""
        self.config = copy.deepcopy(config)
        spec = EAGLE3.parse(config)
        floats = (tensor for tensor in usual_tensors(spec) if tensor.name not in ("d2t", "t2d"))
        self.tensors = {tensor.name: weight(tensor.name, *tensor.shape) for tensor in floats}
        return self.keep(KEPT) if spec.has_reduced_vocab else self

    def as_bin(self, **options):
        self.saver = lambda folder, tensors: torch.save(tensors, folder / "pytorch_model.bin", **options)
        return self

    def sharded(self):
        def save(folder, tensors):
            file_of = {name: f"model-0000{2 - ('layer' in name)}-of-00002.safetensors" for name in tensors}
            for file in set(file_of.values()):
                save_file({name: tensor for name, tensor in tensors.items() if file_of[name] == file}, folder / file)
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))

        self.saver = save
        return self

    def then(self, edit):
        """Call `edit(folder)` after the draft has been saved."""
        self.edits.append(edit)
        return self

    def rewrite(self, file, function):
        """After saving, replace a file's bytes with the result of calling the function on them."""
        return self.then(lambda folder: (folder / file).write_bytes(function((folder / file).read_bytes())))

    def remove(self, file):
        return self.then(lambda folder: (folder / file).unlink())

    def extra_file(self, file, tensors=None):
        return self.then(lambda folder: save_file(tensors or self.tensors, folder / file))

    def save(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        (self.folder / "config.json").write_text(json.dumps(self.config, indent=2))
        self.saver(self.folder, self.tensors)
        for edit in self.edits:
            edit(self.folder)
        return self.folder

    def validate(self, **options):
        return validate(self.save(), **options)


def validate(source, **options):
    """Return the validation report, even if the check could not be completed."""
    try:
        return validate_checkpoint(source, **{"device": "cpu"} | options)
    except CannotCheckError as error:
        if error.report is None:
            raise
        return error.report


def found(report, severity=None):
    """Return the rule name of each finding, or of each finding with this severity."""
    return [finding.rule for finding in report.findings if severity in (None, finding.severity)]


def only(report):
    """Assert that the report has exactly one finding, and return it."""
    assert len(report.findings) == 1, report.findings
    return report.findings[0]


class Trap:
    """An object that creates a file when it is unpickled, so that a test can tell whether pickled code was run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")
