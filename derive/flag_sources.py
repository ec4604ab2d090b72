"""Facts about a release's command line that are read from its source, because they apply after the parser has run."""

import ast
import re
from functools import lru_cache
from pathlib import Path

from features import marks_found

_VLLM_V1 = "v1/spec_decode/eagle.py v1/spec_decode/llm_base_proposer.py"
_VLLM_V2 = "v1/worker/gpu/spec_decode/eagle/utils.py v1/worker/gpu/spec_decode/*.py config/speculative.py"
_SGLANG_LORA = "srt/server_args.py srt/arg_groups/lora_hook.py"
# For each behaviour: the files to search, and the pattern that one of them must hold.
_MARKS = {
    "vllm": {
        "dashed-keys": ("engine/arg_utils.py", r'(?s)replace\("-", "_"\).{1,40}speculative_config'),
        "speculators-settings": ("transformers_utils/config.py", r"speculative_config.update\(vllm_speculative_config"),
        "remote-verifier": ("transformers_utils/config.py", "verifier must name a remote model"),
        "backend-variable": ("envs.py", '"VLLM_ATTENTION_BACKEND"'),
        "v1-runner": ("v1/worker/gpu_model_runner.py", "class GPUModelRunner"),
        "runner-choice": ("config/vllm.py", "def use_v2_model_runner"),
        "v1-separate-backend": (_VLLM_V1, r"backend=spec_cfg.attention_backend"),
        "v2-backend-key": (_VLLM_V2, r'backend=speculative_config.attention_backend|"attention_backend", "attention_c'),
        "lora": ("engine/arg_utils.py config/lora.py", "decreasing num_speculative_tokens"),
    },
    "sglang": {
        "serve-command": ("cli/serve.py", "def serve"),
        "positional-model": ("cli/serve.py", "positional_model_path"),
        "model-type-flag": ("cli/serve.py", '"--model-type"'),
        "dry-run-flag": ("cli/serve.py", '"--dry-run"'),
        "short-model-flag": ("cli/utils.py", '"--model"'),
        "refuses-lora": (_SGLANG_LORA, "LoRA is only compatible with NGRAM speculative"),
        "lora": (_SGLANG_LORA, "LoRA is only compatible with NGRAM, EAGLE, NEXTN, EAGLE3"),
    },
}


def behaviours(package: Path) -> list[str]:
    return marks_found(package, _MARKS[package.name])


@lru_cache(maxsize=200)
def _tree(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes())


def _lineage(root: Path, module: str, name: str) -> list[ast.ClassDef]:
    """A class and its base classes, found by following imports."""
    folder = root.joinpath(*module.split("."))
    path = next((path for path in (folder.with_suffix(".py"), folder / "__init__.py") if path.is_file()), None)
    for node in ast.walk(_tree(path)) if path else ():
        if isinstance(node, ast.ClassDef) and node.name == name:
            return [node, *(item for base in node.bases for item in _lineage(root, module, ast.unparse(base)))]
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                parents = path.relative_to(root).parts[: -node.level] if node.level else ()
                return _lineage(root, ".".join([*parents, *filter(None, [node.module])]), alias.name)
    return []


def _member(classes: list[ast.ClassDef], name: str):
    """The literal that a class attribute holds or that a method returns. None if it is anything else."""
    for node in (node for item in classes for node in item.body):
        target = getattr(node, "target", None) or next(iter(getattr(node, "targets", ())), None)
        if name in (getattr(node, "name", None), getattr(target, "id", None)):
            try:
                return ast.literal_eval((node.body[-1] if isinstance(node, ast.FunctionDef) else node).value)
            except (ValueError, AttributeError):
                return None
    return None


def vllm_backends(package: Path) -> list[dict]:
    """Each attention backend, with the kind of attention that it takes and the cache types that it lists."""
    files = [*package.glob("v1/attention/backends/registry.py"), *package.glob("attention/backends/registry.py")]
    enums = (node for path in files for node in _tree(path).body if getattr(node, "name", "") == "AttentionBackendEnum")
    backends = []
    for node in (node for enum in enums for node in enum.body if isinstance(node, ast.Assign)):
        module, _, name = (ast.literal_eval(node.value) or "").rpartition(".")
        classes, backend = _lineage(package.parent, module, name) if module else [], {"name": node.targets[0].id}
        mla, sparse = _member(classes, "is_mla"), _member(classes, "is_sparse")
        if None not in (mla, sparse):
            backend["attention"] = "sparse" if sparse else "mla" if mla else "plain"
            backend["cache_types"] = _member(classes, "supported_kv_cache_dtypes") or []
            own = {getattr(node, "name", None) for item in classes[:-2] + classes[:1] for node in item.body}
            backend["has_other_cache_types"] = "supports_kv_cache_dtype" in own or not backend["cache_types"]
        backends.append(backend)
    return backends


def vllm_cache_types(package: Path) -> list[str]:
    found = re.search(r"(?s)\nCacheDType = Literal(\[.*?\])", (package / "config/cache.py").read_text())
    return ast.literal_eval(found[1])


def vllm_v2_targets(package: Path) -> list[str]:
    """The classes with experts that get the V2 model runner. Empty if the release does not choose by such a list."""
    source = "".join(path.read_text() for path in package.glob("config/vllm.py"))
    found = re.search(r"(?ms)^DEFAULT_V2_MODEL_RUNNER_ARCHITECTURES = .*?\)$", source)
    return re.findall(r'"(\w+)"', found[0]) if found else []


def sglang_stored_quantisations(package: Path) -> list[str]:
    """The methods that need a config file in the checkpoint, and so cannot be applied to an unquantised draft."""
    module = "sglang.srt.layers.quantization"
    source = (package / "srt/layers/quantization/__init__.py").read_text()
    loaders = "".join((package / "srt/model_loader" / name).read_text() for name in ("weight_utils.py", "loader.py"))
    methods = dict(re.findall(r'"([\w-]+)": (\w+Config),', source)[::-1])
    needs_file = (
        name
        for name, item in methods.items()
        if _member(_lineage(package.parent, module, item), "get_config_filenames")
    )
    return sorted(name for name in needs_file if f'"{name}"' not in loaders and not name.startswith("modelopt"))


def llama_server_flags(root: Path) -> list[dict]:
    """The options that common/arg.cpp gives to the server."""
    source = re.sub(r"(?m)^\s*//.*", "", (root / "common/arg.cpp").read_text())
    flags = {}
    for text in source.partition("void common_params_add_preset_options")[0].split("add_opt(common_arg(")[1:]:
        examples = re.search(r"set_examples\(\{(.*?)\}", text, re.DOTALL)
        is_given = not examples or re.search("EXAMPLE_(SERVER|COMMON)", examples[1])
        if not is_given or re.search(r"set_excludes\(\{[^}]*EXAMPLE_SERVER", text):
            continue
        lists = re.match(r'\s*(\{\s*"-.*?\})(?:,\s*(\{\s*"-.*?\}))?', text, re.DOTALL)
        on, off = (re.findall(r'"(-[^"]+)"', part or "") for part in lists.groups())
        handler = re.search(r"\[\w*\]\(common_params &[^,)]*(.*?)\)", text)[1]
        variable = re.search(r'set_env\("(\w+)"', text)
        flag = {"names": on + off, "setting": on[0], "off": off, "removed": "arg_removed(" in text}
        flag |= {"values": 0 if "bool" in handler else handler.count(","), "variable": variable and variable[1]}
        flag["kind"] = "leading-integer" if re.match(r", int\b", handler) else None
        flags.setdefault(on[0], {key: value for key, value in flag.items() if value})
    return list(flags.values())


def llama_speculative_types(root: Path) -> list[str]:
    return re.findall(r'\{"([\w-]+)",\s+COMMON_SPECULATIVE_TYPE_', (root / "common/speculative.cpp").read_text())


def llama_converter_flags(root: Path) -> list[dict]:
    flags = []
    for node in ast.walk(_tree(root / "convert_hf_to_gguf.py")):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "parser.add_argument":
            names, options = [item.value for item in node.args], {item.arg: item.value for item in node.keywords}
            flag = {"names": names, "setting": names[0]} | ({} if "action" in options else {"values": 1})
            flag |= {"choices": ast.literal_eval(options["choices"])} if "choices" in options else {}
            flags += [flag] if names[0].startswith("-") else []
    return flags
