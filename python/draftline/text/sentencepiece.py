"""SentencePiece's BPE, which GGUF calls "llama".

It ranks merges by the score of their result and breaks ties by position. The tokenizers package
ranks pairs and has no ties, so it would split some runs of one character differently.
"""

import heapq

from draftline.text.vocabulary import TokenType, Vocabulary

_SPACE = "▁"


class SentencePieceCodec:
    adds_bos_by_default = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.adds_space_prefix = vocabulary.value("add_space_prefix", bool, True)
        self._scores = vocabulary.per_token("scores", float, default=0.0)
        self._ids: dict[str, int] = {}
        byte_ids = {}
        for id, (token, type) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
            if type == TokenType.NORMAL:
                self._ids[token] = id
            elif type == TokenType.BYTE:
                byte_ids[token] = id
        names = [f"<0x{byte:02X}>" for byte in range(256)]
        if byte_ids.keys() != set(names):
            raise vocabulary.fault("tokens", "must have the 256 byte tokens <0x00> to <0xFF>")
        self._byte_ids = [byte_ids[name] for name in names]

    def encode(self, text: str) -> list[int]:
        prefix = " " if self.adds_space_prefix else ""
        ids = []
        for piece in self._merge((prefix + text).replace(" ", _SPACE)):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += [self._byte_ids[byte] for byte in piece.encode()]
        return ids

    def spell(self, token: str) -> bytes:
        """The text of a normal token."""
        return token.replace(_SPACE, " ").encode("utf-8", "surrogateescape")

    def _merge(self, text: str) -> list[str]:
        """Joins the best pair of neighbours until none forms a token, in O(n log n)."""
        size = len(text)
        # The pieces are a linked list, indexed by where each starts. An absorbed one ends at 0.
        ends, previous = list(range(1, size + 1)), list(range(-1, size))
        queue: list[tuple[float, int, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and (middle := ends[start]) < size:
                id = self._ids.get(text[start : ends[middle]])
                if id is not None:
                    heapq.heappush(queue, (-self._scores[id], start, middle, ends[middle]))

        for start in range(size):
            offer(start)
        while queue:
            _, start, middle, end = heapq.heappop(queue)
            if ends[start] == middle and ends[middle] == end:  # neither side has changed since
                ends[start], ends[middle], previous[end] = end, 0, start
                offer(previous[start])
                offer(start)
        return [text[start:end] for start, end in enumerate(ends) if end]
