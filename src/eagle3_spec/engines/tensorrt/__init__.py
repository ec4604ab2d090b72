"""How TensorRT-LLM loads a draft, and how it is launched."""
