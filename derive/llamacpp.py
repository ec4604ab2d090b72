"""Derive which classes llama.cpp can convert to GGUF, and which of its architectures can capture hidden states."""

import ast
import re
from pathlib import Path


def _converters(root: Path) -> dict[str, tuple[str, str]]:
    """Map each class name that has a text converter to (the converter's name, its MODEL_ARCH constant)."""
    trees = (ast.parse(path.read_bytes()) for path in sorted((root / "conversion").glob("*.py")))
    classes = {node.name: node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}

    def architecture(node: ast.ClassDef) -> str | None:
        assigned = (
            re.fullmatch(r"model_arch = gguf.MODEL_ARCH.(\w+)", ast.unparse(statement)) for statement in node.body
        )
        inherited = (architecture(classes[base.id]) for base in node.bases if getattr(base, "id", None) in classes)
        return next((match[1] for match in assigned if match), None) or next(filter(None, inherited), None)

    converters = {}
    for node in classes.values():
        calls = (call for call in node.decorator_list if ast.unparse(call).startswith("ModelBase.register("))
        if (constant := architecture(node)) not in (None, "MMPROJ"):
            names = [name.value for call in calls for name in call.args if hasattr(name, "value")]
            converters |= dict.fromkeys(names, (node.name, constant))
    return converters


def _graph_sources(root: Path) -> dict[str, str]:
    """Map each architecture's name to the source file of its compute graph, which may belong to another model."""
    folder = root / "src"
    model = r"llama_model_(\w+)"
    names = dict(re.findall(r'\{ (LLM_ARCH_\w+),\s*"([^"]+)"', (folder / "llama-arch.cpp").read_text()))
    cases = re.findall(rf"((?:case LLM_ARCH_\w+:\s*)+)return new {model}", (folder / "llama-model.cpp").read_text())
    texts = [path.read_text() for path in sorted(folder.glob("models/*.cpp"))]
    structs = re.findall(rf"(?s)struct {model} : public {model} (.*?)\n\}};", (folder / "models/models.h").read_text())
    # A model without its own graph reuses the graph that its struct names, or else the graph of its base struct.
    graph_owners = {
        name: (re.findall(rf"(?:using graph =|struct graph : public) {model}", body) or [base])[0]
        for name, base, body in structs
    }

    def source(name: str) -> str:
        own_source = next(
            (text for text in texts if re.search(rf"llama_model_{name}::graph\w*(<\w+>)?::graph\w*\(", text)), ""
        )
        return own_source or (source(graph_owners[name]) if name in graph_owners else "")

    return {names[arch]: source(name) for labels, name in cases for arch in re.findall(r"LLM_ARCH_\w+", labels)}


def _capture(source: str) -> dict | str | None:
    """Return how a graph captures states. Return None if the source is missing, or loops over its layers elsewhere."""
    if "t_layer_inp" in source:
        return {"numbering": "as-given", "last_tap": "t_h_nextn" in source}
    return "refused" if re.search(r"for \(\w+ il = ", source) else None


def llamacpp_classes(root: Path) -> tuple[dict, dict]:
    """Return (the draft classes, how each target captures). Targets are listed by class and by GGUF architecture."""
    constants = (root / "gguf-py/gguf/constants.py").read_text()
    names = dict(re.findall(r'MODEL_ARCH\.(\w+):\s*"([^"]+)"', constants))
    converters = _converters(root)
    captures = {name: _capture(text) for name, text in _graph_sources(root).items()}
    drafts = [name for name, (converter, _) in converters.items() if converter == "LlamaModel"]
    drafts = sorted(name for name in drafts if re.fullmatch(r".*Eagle3.*|LlamaForCausalLM", name))
    targets = {
        name: captures.get(names.get(constant)) for name, (_, constant) in converters.items() if "Eagle3" not in name
    }
    drafts.sort(key=lambda name: name != "LlamaForCausalLMEagle3")  # the usual class comes first
    return dict.fromkeys(drafts, "llama"), targets | captures


def llamacpp_choices(root: Path) -> dict[str, list[str]]:
    """Return the tokenizers and pre-tokenizers that llama.cpp can load."""
    source = (root / "src/llama-vocab.cpp").read_text()
    loader = source[source.index("void llama_vocab::impl::load(") : source.index("unknown pre-tokenizer type")]
    variables = {"tokenizer": "tokenizer_model", "pre-tokenizer": "tokenizer_pre"}
    return {key: sorted({*re.findall(rf'{name}\s*==\s*"([^"]+)"', loader)}) for key, name in variables.items()}
