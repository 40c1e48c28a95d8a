"""The text that the parsers read, in which a format's special tokens can be seen.

The engine's text leaves special tokens out, so they are put back in their places. Ordinary tokens
that only spell one, as when a model quotes its user, are escaped so that no parser reacts to them.
"""

import collections
import itertools
import re
from collections.abc import Collection, Sequence

from jax_infer.text.detokenizer import Detokenizer
from jax_infer.text.tokenizer import Tokenizer

_ESCAPE = "\udfff"  # half of a surrogate pair, which no decoded text has


def unescaped(text: str) -> str:
    return text.replace(_ESCAPE, "")


class MarkedText:
    """Of one output. The special tokens that are `shown` have to include the `markers`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        markers: Collection[str],
        shown: Collection[int],
    ) -> None:
        self._spellings, self._shown = tokenizer.special_tokens, shown
        # The engine holds back what may start a stop string, so its text can lag behind the tokens.
        # Decoding them again tells where in that text each special token belongs.
        self._detokenizer, self._num_decoded = Detokenizer(tokenizer, prompt, ()), 0
        self._waiting: collections.deque[tuple[int, str]] = collections.deque()
        self._num_read, self._tail = 0, ""
        self._longest = max(map(len, markers), default=1)
        # The escape goes before a marker's last character, so nothing has to be held back for it.
        places = (f"(?<={re.escape(m[:-1])})(?={re.escape(m[-1])})" for m in sorted(markers))
        self._to_escape = re.compile("|".join(places) or "(?!)")

    def add(self, text: str, token_ids: Sequence[int]) -> str:
        """From the next tokens, and the text without special tokens that came with them."""
        for is_shown, run in itertools.groupby(token_ids, self._shown.__contains__):
            if is_shown:
                self._waiting += [(self._num_decoded, self._spellings[token]) for token in run]
            else:
                self._num_decoded += len(self._detokenizer.add_all(list(run)))
        pieces, start, end = [], self._num_read, self._num_read + len(text)
        while self._waiting and self._waiting[0][0] <= end:
            offset, spelling = self._waiting.popleft()
            pieces += [self._escaped(text[self._num_read - start : offset - start]), spelling]
            self._num_read, self._tail = offset, ""
        pieces.append(self._escaped(text[self._num_read - start :]))
        self._num_read = end
        return "".join(pieces)

    def _escaped(self, text: str) -> str:
        whole, start = self._tail + text, len(self._tail)
        self._tail = whole[-self._longest :]
        cuts = [start, *(match.start() for match in self._to_escape.finditer(whole, start)), None]
        return _ESCAPE.join(whole[a:b] for a, b in itertools.pairwise(cuts))
