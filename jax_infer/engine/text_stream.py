"""An output's text as its tokens arrive, up to a stop string."""

from collections.abc import Sequence

from jax_infer.engine.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


def whole_text(tokenizer: Tokenizer, prompt: Sequence[int], output: Sequence[int]) -> str:
    """What a `TextStream` with no stop strings gives, usually in one go."""
    text = tokenizer.continuation(prompt, output)
    if _UNFINISHED not in text:
        return text
    # Some tokenizers replace a whole run of byte tokens if it ends inside a character.
    stream = TextStream(tokenizer, prompt, ())
    return "".join(map(stream.add, output)) + stream.finish()


class TextStream:
    """Gives whole characters, and none that may yet turn out to start a stop string.

    The first stop string to be complete ends the text, so the result does not depend on how the
    text is cut into tokens. Those complete within the first `min_tokens` tokens do not count.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str], min_tokens: int = 0
    ) -> None:
        self.stopped_by: str | None = None
        self._tokenizer, self._stop, self._overlook = tokenizer, stop, min_tokens
        self._counting = False
        # The text leaves special tokens out, so a stop string that spells one is known by its id.
        self.stop_tokens = {tokenizer.special_ids.get(text): text for text in stop}
        self._context = prompt  # the last tokens that ended on a whole character
        self._pending: list[int] = []  # the tokens since,
        self._taken = 0  # and how many of their characters have been used
        self._held = ""

    def add(self, token: int) -> str:
        """The text that this token settles. Add none once `stopped_by` is set."""
        self._counting, self._overlook = self._overlook <= 0, self._overlook - 1
        if self._counting and token in self.stop_tokens:
            self.stopped_by = self.stop_tokens[token]
            return self._release()
        if self._tokenizer.is_special(token):
            return ""
        self._pending.append(token)
        text = self._tokenizer.continuation(self._context, self._pending)
        new = text.rstrip(_UNFINISHED)[self._taken :]
        self._taken += len(new)
        if text and not text.endswith(_UNFINISHED):
            self._context, self._pending, self._taken = self._pending, [], 0
        return self._scan(new)

    def finish(self) -> str:
        """What was held back, once no token is to come."""
        return "" if self.stopped_by else self._release()

    def _release(self) -> str:
        return (
            self._held + self._tokenizer.continuation(self._context, self._pending)[self._taken :]
        )

    def _scan(self, new: str) -> str:
        old, text = len(self._held), self._held + new
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stop
            if self._counting and (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            _, start, self.stopped_by = min(matches)
            return text[:start]
        settled = 0
        while settled < len(text) and not any(s.startswith(text[settled:]) for s in self._stop):
            settled += 1
        self._held = text[settled:]
        return text[:settled]
