"""How llama.cpp loads a draft, and how it is launched."""
