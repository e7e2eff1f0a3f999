"""Constrained decoding, on llguidance: grammars for whole replies, and their token masks."""
