"""The dense decoder: GPT-2, Llama, Mistral, Qwen2 and Qwen3."""
