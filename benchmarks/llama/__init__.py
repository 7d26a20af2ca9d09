"""examples/llama.py beside llama.cpp."""
