"""Converts safetensors checkpoints to GGUF, starting in `checkpoint`.

`layout`, `drafter` and `heads` describe GGUF files, the `hf_` modules read checkpoints, and
`families` has each architecture's share of both.
"""
