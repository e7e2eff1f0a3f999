"""Gemma 4's BPE, which spells text as SentencePiece does but merges by rank."""

import re

from draftline.text.merges import Merger
from draftline.text.sentencepiece import SPACE, spell
from draftline.text.vocabulary import Vocabulary


class GemmaCodec:
    adds_space_prefix = False
    adds_bos_by_default = True
    spell = staticmethod(spell)

    def __init__(self, vocabulary: Vocabulary) -> None:
        vocabulary.byte_ids()  # without all of them, text would be dropped in silence
        self._merger = Merger(vocabulary)
        self._breaks = {
            token: id for id, token in enumerate(vocabulary.tokens) if token.startswith("\n")
        }

    def encode(self, text: str) -> list[int]:
        ids = []
        for run in re.findall(r"\n+|[^\n]+", text.replace(" ", SPACE)):
            ids += [self._breaks[run]] if run in self._breaks else self._merger.encode(run)
        return ids
