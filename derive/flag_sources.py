"""Derive the command-line facts that running a release's argument parser does not show, by reading its source."""

import ast
import re
from functools import lru_cache
from pathlib import Path

from derive.features import matching_names

_VLLM_V1 = "v1/spec_decode/eagle.py v1/spec_decode/llm_base_proposer.py"
_VLLM_V2 = "v1/worker/gpu/spec_decode/eagle/utils.py v1/worker/gpu/spec_decode/*.py config/speculative.py"
_SGLANG_LORA = "srt/server_args.py srt/arg_groups/lora_hook.py"
# For each `Behaviour` in facts/parsers: the files to search, and a pattern that must occur in one of them.
_PATTERNS = {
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
    return matching_names(package, _PATTERNS[package.name])


@lru_cache(maxsize=200)
def _parse_file(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes())


def _class_and_bases(root: Path, module: str, name: str) -> list[ast.ClassDef]:
    """Return the definitions of a class and of its base classes, following imports where necessary."""
    folder = root.joinpath(*module.split("."))
    path = next((path for path in (folder.with_suffix(".py"), folder / "__init__.py") if path.is_file()), None)
    if path is None:
        return []
    for node in ast.walk(_parse_file(path)):
        if isinstance(node, ast.ClassDef) and node.name == name:
            return [
                node,
                *(ancestor for base in node.bases for ancestor in _class_and_bases(root, module, ast.unparse(base))),
            ]
        if not isinstance(node, ast.ImportFrom):
            continue
        for alias in node.names:
            if (alias.asname or alias.name) == name:
                parents = path.relative_to(root).parts[: -node.level] if node.level else ()
                return _class_and_bases(root, ".".join([*parents, *filter(None, [node.module])]), alias.name)
    return []


def _literal_member(classes: list[ast.ClassDef], name: str):
    """Return the literal value of a class attribute, or the literal that a method returns. Otherwise return None."""
    for node in (node for definition in classes for node in definition.body):
        target = getattr(node, "target", None) or next(iter(getattr(node, "targets", ())), None)
        if name in (getattr(node, "name", None), getattr(target, "id", None)):
            try:
                return ast.literal_eval((node.body[-1] if isinstance(node, ast.FunctionDef) else node).value)
            except (ValueError, AttributeError):
                return None
    return None


def vllm_backends(package: Path) -> list[dict]:
    """Return each attention backend, with the kind of attention and the KV cache dtypes that it supports."""
    files = [*package.glob("v1/attention/backends/registry.py"), *package.glob("attention/backends/registry.py")]
    enums = (
        node for path in files for node in _parse_file(path).body if getattr(node, "name", "") == "AttentionBackendEnum"
    )
    backends = []
    for node in (node for enum in enums for node in enum.body if isinstance(node, ast.Assign)):
        module, _, name = (ast.literal_eval(node.value) or "").rpartition(".")
        classes = _class_and_bases(package.parent, module, name) if module else []
        backend = {"name": node.targets[0].id}
        is_mla = _literal_member(classes, "is_mla")
        is_sparse = _literal_member(classes, "is_sparse")
        if None not in (is_mla, is_sparse):
            backend["attention"] = "sparse" if is_sparse else ("mla" if is_mla else "plain")
            backend["cache_types"] = _literal_member(classes, "supported_kv_cache_dtypes") or []
            # A backend that overrides supports_kv_cache_dtype may accept more types than it lists.
            methods = {getattr(node, "name", None) for cls in classes[:-2] + classes[:1] for node in cls.body}
            backend["has_other_cache_types"] = "supports_kv_cache_dtype" in methods or not backend["cache_types"]
        backends.append(backend)
    return backends


def vllm_cache_types(package: Path) -> list[str]:
    match = re.search(r"(?s)\nCacheDType = Literal(\[.*?\])", (package / "config/cache.py").read_text())
    return ast.literal_eval(match[1])


def vllm_v2_targets(package: Path) -> list[str]:
    """Return the mixture-of-experts classes that use the V2 model runner by default, if the release has such a list."""
    source = "".join(path.read_text() for path in package.glob("config/vllm.py"))
    match = re.search(r"(?ms)^DEFAULT_V2_MODEL_RUNNER_ARCHITECTURES = .*?\)$", source)
    return re.findall(r'"(\w+)"', match[0]) if match else []


def sglang_stored_quantisations(package: Path) -> list[str]:
    """Return the quantisation methods that need a config file in the checkpoint, which an unquantised draft lacks."""
    module = "sglang.srt.layers.quantization"
    source = (package / "srt/layers/quantization/__init__.py").read_text()
    loaders = "".join((package / "srt/model_loader" / name).read_text() for name in ("weight_utils.py", "loader.py"))
    config_classes = dict(re.findall(r'"([\w-]+)": (\w+Config),', source)[::-1])
    needs_file = (
        name
        for name, config_class in config_classes.items()
        if _literal_member(_class_and_bases(package.parent, module, config_class), "get_config_filenames")
    )
    return sorted(name for name in needs_file if f'"{name}"' not in loaders and not name.startswith("modelopt"))


def llama_server_flags(root: Path) -> list[dict]:
    """Return the flags that common/arg.cpp defines for llama-server."""
    source = re.sub(r"(?m)^\s*//.*", "", (root / "common/arg.cpp").read_text())
    flags = {}
    for text in source.partition("void common_params_add_preset_options")[0].split("add_opt(common_arg(")[1:]:
        examples = re.search(r"set_examples\(\{(.*?)\}", text, re.DOTALL)
        is_for_server = not examples or re.search("EXAMPLE_(SERVER|COMMON)", examples[1])
        if not is_for_server or re.search(r"set_excludes\(\{[^}]*EXAMPLE_SERVER", text):
            continue
        name_lists = re.match(r'\s*(\{\s*"-.*?\})(?:,\s*(\{\s*"-.*?\}))?', text, re.DOTALL)
        on_names, off_names = (re.findall(r'"(-[^"]+)"', part or "") for part in name_lists.groups())
        handler_parameters = re.search(r"\[\w*\]\(common_params &[^,)]*(.*?)\)", text)[1]
        variable = re.search(r'set_env\("(\w+)"', text)
        flag = {
            "names": on_names + off_names,
            "setting": on_names[0],
            "off": off_names,
            "removed": "arg_removed(" in text,
        }
        flag |= {
            "nargs": 0 if "bool" in handler_parameters else handler_parameters.count(","),
            "variable": variable and variable[1],
        }
        flag["kind"] = "leading-integer" if re.match(r", int\b", handler_parameters) else None
        flags.setdefault(on_names[0], {key: value for key, value in flag.items() if value})
    return list(flags.values())


def llama_speculative_types(root: Path) -> list[str]:
    return re.findall(r'\{"([\w-]+)",\s+COMMON_SPECULATIVE_TYPE_', (root / "common/speculative.cpp").read_text())


def llama_converter_flags(root: Path) -> list[dict]:
    """Return the flags of convert_hf_to_gguf.py."""
    flags = []
    for node in ast.walk(_parse_file(root / "convert_hf_to_gguf.py")):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "parser.add_argument":
            names = [argument.value for argument in node.args]
            options = {keyword.arg: keyword.value for keyword in node.keywords}
            flag = {"names": names, "setting": names[0]}
            if "action" not in options:
                flag["nargs"] = 1
            if "choices" in options:
                flag["choices"] = ast.literal_eval(options["choices"])
            if names[0].startswith("-"):
                flags.append(flag)
    return flags
