"""GGUF files: their header and tensor types, and the config, names and tokenizer that they stand for."""
