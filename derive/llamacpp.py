"""Which classes llama.cpp converts, and which of its architectures record their layers' inputs."""

import ast
import re
from pathlib import Path


def _converters(root: Path) -> dict[str, tuple[str, str]]:
    """For each class name that a text converter is registered for: that converter, and its architecture's constant."""
    trees = (ast.parse(path.read_bytes()) for path in sorted((root / "conversion").glob("*.py")))
    classes = {node.name: node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}

    def architecture(node: ast.ClassDef) -> str | None:
        own = (re.fullmatch(r"model_arch = gguf.MODEL_ARCH.(\w+)", ast.unparse(item)) for item in node.body)
        inherited = (architecture(classes[base.id]) for base in node.bases if getattr(base, "id", None) in classes)
        return next((found[1] for found in own if found), None) or next(filter(None, inherited), None)

    found = {}
    for node in classes.values():
        calls = (call for call in node.decorator_list if ast.unparse(call).startswith("ModelBase.register("))
        if (constant := architecture(node)) not in (None, "MMPROJ"):
            found |= {
                name.value: (node.name, constant) for call in calls for name in call.args if hasattr(name, "value")
            }
    return found


def _graph_sources(root: Path) -> dict[str, str]:
    """For each architecture's name, the source of the graph that it runs, which may be another model's."""
    folder, model = root / "src", r"llama_model_(\w+)"
    names = dict(re.findall(r'\{ (LLM_ARCH_\w+),\s*"([^"]+)"', (folder / "llama-arch.cpp").read_text()))
    cases = re.findall(rf"((?:case LLM_ARCH_\w+:\s*)+)return new {model}", (folder / "llama-model.cpp").read_text())
    texts = [path.read_text() for path in sorted(folder.glob("models/*.cpp"))]
    from_config = re.findall(
        rf"(?s)struct {model} : public {model} (.*?)\n\}};", (folder / "models/models.h").read_text()
    )
    lenders = {
        name: (re.findall(rf"(?:using graph =|struct graph : public) {model}", body) or [base])[0]
        for name, base, body in from_config
    }

    def source(name: str) -> str:
        own = next(
            (text for text in texts if re.search(rf"llama_model_{name}::graph\w*(<\w+>)?::graph\w*\(", text)), ""
        )
        return own or (source(lenders[name]) if name in lenders else "")

    return {names[arch]: source(name) for labels, name in cases for arch in re.findall(r"LLM_ARCH_\w+", labels)}


def _capture(source: str) -> dict | str | None:
    """None where the graph was not found, or leaves its layers to a function elsewhere."""
    if "t_layer_inp" in source:
        return {"numbering": "as-given", "last_tap": "t_h_nextn" in source}
    return "refused" if re.search(r"for \(\w+ il = ", source) else None


def llamacpp_classes(root: Path) -> tuple[dict, dict]:
    """The draft classes, and how each target captures. A GGUF target goes by its architecture's name."""
    constants = (root / "gguf-py/gguf/constants.py").read_text()
    names = dict(re.findall(r'MODEL_ARCH\.(\w+):\s*"([^"]+)"', constants))
    converters, captures = _converters(root), {name: _capture(text) for name, text in _graph_sources(root).items()}
    drafts = [name for name, (converter, _) in converters.items() if converter == "LlamaModel"]
    drafts = sorted(name for name in drafts if re.fullmatch(r".*Eagle3.*|LlamaForCausalLM", name))
    targets = {
        name: captures.get(names.get(constant)) for name, (_, constant) in converters.items() if "Eagle3" not in name
    }
    return dict.fromkeys(sorted(drafts, key=lambda name: name != "LlamaForCausalLMEagle3"), "llama"), targets | captures


def llamacpp_choices(root: Path) -> dict[str, list[str]]:
    """The tokenizers and pre-tokenizers that its loader accepts."""
    source = (root / "src/llama-vocab.cpp").read_text()
    loader = source[source.index("void llama_vocab::impl::load(") : source.index("unknown pre-tokenizer type")]
    variables = {"tokenizer": "tokenizer_model", "pre-tokenizer": "tokenizer_pre"}
    return {key: sorted({*re.findall(rf'{name}\s*==\s*"([^"]+)"', loader)}) for key, name in variables.items()}
