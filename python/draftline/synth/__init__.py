"""Random-weight GGUF models, for tests and timing. Builds on `convert`'s layouts and writer."""
