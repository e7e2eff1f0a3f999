"""Converts safetensors checkpoints to GGUF."""
