"""The measurements behind `draftline bench`.

The fields of the result classes are the keys of `--json`. There, `peer` is the llama.cpp baseline.
"""
