"""How TensorRT-LLM loads a draft, and how to launch it."""
