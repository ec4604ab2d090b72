"""The command that `launch` prints for each real target, for the engine's own argument parsing and resolution."""

import json
import os
import shutil
from pathlib import Path

from eagle3_spec import launch_command
from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.engines import DEFAULT_ENGINES
from testkit.drafts import CONFIG, MLA

_FOLDER = Path(os.environ.get("EAGLE3_SPEC_TEST_DATA", "absent"), "corpus", "target-folders")
NAMES = sorted(path.parent.name for path in _FOLDER.glob("*/config.json"))
_KINDS = {
    "llama": {},
    "mla": MLA | {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "model_type": "kimi_k2", "num_key_value_heads": 32},
}
# What SGLang asks about the machine. vLLM resolves its command on its CPU platform.
_GPUS = {
    "Ampere": {"capability": (8, 0), "facts": "is_cuda has_flashinfer"},
    "Hopper": {"capability": (9, 0), "facts": "is_cuda has_flashinfer is_sm90 is_hopper_with_cuda_12_3"},
    "Blackwell": {"capability": (10, 0), "facts": "is_cuda has_flashinfer is_sm100 is_sm100_or_sm110 is_blackwell"},
}
_REMOTE_CONFIG = """
from transformers import PretrainedConfig

class {name}(PretrainedConfig):
    model_type = "{model_type}"

    def __init__(self, **keys):
        parts = [key for key in ("text_config", "vision_config") if isinstance(keys.get(key), dict)]
        super().__init__(**keys | {{key: PretrainedConfig(**keys[key]) for key in parts}})
"""


def _with_remote_code(name: str, scratch: Path) -> Path:
    """The corpus holds no Python files, so a plain config class stands in for a target's own."""
    folder = shutil.copytree(_FOLDER / name, scratch / "commands" / name.replace("-", "_").replace(".", "_"))
    folder.chmod(0o755)
    config = json.loads((folder / "config.json").read_text())
    if place := config.get("auto_map", {}).get("AutoConfig"):
        module, _, title = place.rpartition(".")
        (folder / f"{module}.py").write_text(_REMOTE_CONFIG.format(name=title, model_type=config["model_type"]))
    return folder


def jobs_for(name: str, scratch: Path):
    """The drafts are configs alone, in float16 and with a short context, so that the commands need many flags."""
    target = open_target(folder := _with_remote_code(name, scratch)).spec
    sizes = {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size, "num_attention_heads": 32}
    sizes |= {"head_dim": 128, "num_key_value_heads": 8, "eagle_config": {}, "torch_dtype": "float16"}
    for kind, changes in _KINDS.items():
        (draft := scratch / "commands" / f"{name}-{kind}").mkdir(parents=True)
        (draft / "config.json").write_text(json.dumps(CONFIG | sizes | changes))
        for engine in DEFAULT_ENGINES:
            launch = launch_command(draft / "config.json", folder, engine)
            if launch.command and not any(note.startswith("Not decided") for note in launch.notes):
                job = {"draft": str(draft), "target": str(folder), "command": launch.command, "ours": "ok"}
                for gpu in _GPUS if engine == "sglang" else ["a CPU"]:
                    yield engine, job | {"case": f"{name}, {kind} draft, on {gpu}", "gpu": _GPUS.get(gpu)}
