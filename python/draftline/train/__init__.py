"""Training a drafter on its target's own answers.

`run.train` is the entry point. Every module but `settings` and `progress` needs PyTorch.
"""
