"""Reasoning between two tags, at the start of a reply."""

from typing import NamedTuple

from jax_infer.text.replies.parts import split_before

END_OF_THINKING = "</think>"
PROMPT_END_TOKENS = 16  # which are enough for `opens_reasoning`


class Tags(NamedTuple):
    start: str
    end: str
    name: str = ""  # follows the first tag

    @property
    def opening(self) -> str:
        return self.start + self.name


THINK = Tags("<think>", END_OF_THINKING)
REASONING_TAGS = (
    THINK,
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<|channel>", "<channel|>", "thought"),  # Gemma 4
)


def opens_reasoning(prompt: str, tags: Tags = THINK) -> bool:
    return prompt.rstrip().endswith(tags.opening)


class ReasoningParser:
    """White space next to the tags is dropped."""

    def __init__(
        self, tags: Tags, prompt: str, continued: str = "", call_start: str | None = None
    ) -> None:
        """The first tag may end the prompt, or be in the start of a reply that is `continued`.

        A `call_start` ends the reasoning too, and stays in the rest.
        """
        self._tags, self._ends = tags, (tags.end, call_start) if call_start else (tags.end,)
        self._follows_tag, self._pending = opens_reasoning(prompt, tags), ""
        self.is_thinking = self._follows_tag or (
            tags.opening in continued and tags.end not in continued
        )
        self.may_start = not (self.is_thinking or continued.strip())

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        """The reasoning and the rest, as far as they are now certain."""
        self._extend(text)
        if self.may_start:
            start = self._pending.lstrip()
            if start.startswith(self._tags.opening):
                self.is_thinking = True
                self._pass(self._tags.opening)
            elif self._tags.opening.startswith(start) and not is_last:
                return "", ""
            self.may_start = False
        reasoning = ""
        if self.is_thinking:
            reasoning, self._pending = split_before(self._ends, self._pending, is_last)
            if not self._pending.lstrip().startswith(self._ends):
                return reasoning, ""
            self.is_thinking = False
            self._pass(self._tags.end)
        rest, self._pending = self._pending, ""
        return reasoning, rest

    def _pass(self, tag: str) -> None:
        after = self._pending.lstrip().removeprefix(tag)
        self._pending, self._follows_tag = "", True
        self._extend(after)

    def _extend(self, text: str) -> None:
        self._pending += text.lstrip() if self._follows_tag else text
        self._follows_tag = self._follows_tag and not self._pending
