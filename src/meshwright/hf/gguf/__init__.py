"""A GGUF file as a config, a tokenizer and weights of transformers."""
