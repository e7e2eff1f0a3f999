"""SentencePiece's BPE, which GGUF calls "llama", for files that have scores and no merges.

It ranks merges by the score of their result and breaks ties by position. The tokenizers package
ranks pairs and has no ties, so it would split some runs of one character differently.
"""

import heapq
import math

from draftline.text.vocabulary import SPACE, TokenType, Vocabulary


class SentencePiece:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._scores = vocabulary.per_token("scores", float, default=0.0)
        if any(map(math.isnan, self._scores)):
            raise vocabulary.fault("scores", "holds NaN")
        self._ids = {
            token: id
            for id, token in enumerate(vocabulary.tokens)
            if vocabulary.types[id] == TokenType.NORMAL
        }
        self._byte_ids = vocabulary.byte_ids()

    def encode(self, text: str) -> list[int]:
        ids = []
        for piece in self._merge(text.replace(" ", SPACE)):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += [self._byte_ids[byte] for byte in piece.encode()]
        return ids

    def _merge(self, text: str) -> list[str]:
        """Joins the best pair of neighbours until none forms a token, in O(n log n)."""
        size = len(text)
        # The pieces are a linked list, indexed by where each starts. A merged one ends at 0.
        ends, previous = list(range(1, size + 1)), list(range(-1, size))
        queue: list[tuple[float, int, int, int]] = []

        def push_pair(start: int) -> None:
            if start >= 0 and (middle := ends[start]) < size:
                id = self._ids.get(text[start : ends[middle]])
                if id is not None:
                    heapq.heappush(queue, (-self._scores[id], start, middle, ends[middle]))

        for start in range(size):
            push_pair(start)
        while queue:
            _, start, middle, end = heapq.heappop(queue)
            if ends[start] == middle and ends[middle] == end:  # neither side has changed since
                ends[start], ends[middle], previous[end] = end, 0, start
                push_pair(previous[start])
                push_pair(start)
        return [text[start:end] for start, end in enumerate(ends) if end]
