"""How llama.cpp loads a draft, and how to launch it."""
