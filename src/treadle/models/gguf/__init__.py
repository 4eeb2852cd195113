"""A native decoder as one GGUF file, for llama.cpp and Ollama."""
