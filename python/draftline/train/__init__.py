"""Trains a block drafter by distillation on its target's own answers; `run.train` is the entry.

A block is an anchor (the last verified token) and the slots after it, each of which drafts a token.
Every module but `settings` and `progress` needs PyTorch.
"""
