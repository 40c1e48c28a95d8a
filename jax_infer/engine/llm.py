"""Prompts in, text out."""

import functools
import os
import secrets
import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jax_infer.engine.capacity import Capacity
from jax_infer.engine.chat import ChatTemplate, Conversation
from jax_infer.engine.loading import load
from jax_infer.engine.loop import Generation, run_to_completion
from jax_infer.engine.results import CompletionOutput, Logprob, RequestOutput, Stats
from jax_infer.engine.runner import Runner
from jax_infer.engine.scheduler import Scheduler
from jax_infer.engine.tokenizer import Tokenizer
from jax_infer.models import Llama
from jax_infer.models.checkpoint import Checkpoint
from jax_infer.ops.checks import integer, length, refuse
from jax_infer.ops.implementation import Implementation, choose, choose_where_possible
from jax_infer.sampling import BatchState, FinishReason, Limits, SamplingParams
from jax_infer.sampling.params import one_each
from jax_infer.sampling.rows import RowFormat

Prompt: TypeAlias = str | Sequence[int]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None

_PROGRESS_AFTER_SECONDS = 2
_REASONS: dict[int, Any] = {reason: reason.name.lower() for reason in FinishReason}


class LLM:
    """A model, its tokenizer, and an engine that generates for many prompts at once.

    Args:
        model: A Hugging Face name, a folder with safetensors, or a `jax_infer.models.Llama`.
        dtype: "auto" is the checkpoint's on a GPU and float32 on a CPU.
        max_model_len: The most tokens of a prompt and its output together. By default, the
            model's own limit or 8,192, whichever is less.
        max_num_seqs: The most requests that run at once: 256 on a GPU, 16 on a CPU.
        max_num_batched_tokens: The most prompt tokens in a step, and so in a prompt. By default,
            8,192 or `max_model_len`, whichever is more.
        kv_cache_bytes: The most memory for the KV cache: half of what is free on a GPU, 1 GiB on
            a CPU.
        tokenizer: A name or folder to take the tokenizer from, in place of the model's.
        seed: Makes requests without a seed of their own repeat from run to run.
        implementation: "pallas" and "interpret" use each kernel that admits the model's shapes.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Llama,
        *,
        dtype: DTypeLike = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        kv_cache_bytes: int | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        implementation: Implementation | None = None,
    ) -> None:
        choose("LLM", implementation)  # fail before the download, not after it
        seed = (
            secrets.randbits(64) if seed is None else integer("seed", seed, low=0, high=2**64 - 1)
        )
        if not isinstance(tokenizer, str | os.PathLike | None):
            raise refuse("tokenizer", "a hub name or a folder", tokenizer)
        loaded = load(model, dtype, max_model_len)

        self._tokenizer = None
        if tokenizer is not None:
            self._tokenizer = Tokenizer(Checkpoint(tokenizer))
        elif loaded.checkpoint and loaded.checkpoint.has("tokenizer.json"):
            self._tokenizer = Tokenizer(loaded.checkpoint)
        self._default_params, self._eos_token_ids = loaded.default_params, loaded.eos_token_ids
        if self._tokenizer and not self._eos_token_ids:
            self._eos_token_ids = self._tokenizer.eos_token_ids()
        self._format = RowFormat(loaded.model.config.vocab_size, loaded.max_model_len, Limits())
        words = jnp.array(divmod(seed, 2**32), jnp.uint32)
        self._key = jax.random.wrap_key_data(words, impl="threefry2x32")
        self._capacity = Capacity.plan(
            loaded.model, loaded.max_model_len, max_num_seqs, max_num_batched_tokens, kv_cache_bytes
        )
        limits = loaded.model.kernel_limits() | {"sample_tokens": None}
        self._implementations = {
            op: choose_where_possible(op, implementation, limit) for op, limit in limits.items()
        }
        self._runner = Runner(
            loaded.model,
            self._implementations,
            num_pages=self._capacity.num_pages,
            max_batched_tokens=self._capacity.max_num_batched_tokens,
        )
        self._lock = threading.Lock()

    @functools.cached_property
    def default_params(self) -> SamplingParams:
        """What applies when a call gives no `params`: the checkpoint's generation_config.json."""
        return self._default_params()

    @property
    def implementations(self) -> dict[str, Implementation]:
        """The implementation that each op with a kernel got, by the op's name."""
        return dict(self._implementations)

    @property
    def stats(self) -> Stats:
        return self._runner.meter.stats

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, progress: bool = True
    ) -> list[RequestOutput]:
        """Continue each prompt, a text or a list of token ids. Results come in the same order.

        `params` is one `SamplingParams` or one a prompt. Every prompt is checked before any work
        starts. With `progress`, long work shows a bar if standard error is a terminal.
        """
        length("prompts", prompts, "a text, a list of token ids, or a list of those")
        listed: list[Any] = [prompts] if isinstance(prompts, str) else list(_as_list(prompts))
        if listed and (isinstance(listed[0], int) or getattr(listed[0], "ndim", None) == 0):
            listed = [listed]
        with self._lock:
            encoded = [
                (p, self._needs_tokenizer().encode(p)) if isinstance(p, str) else (None, p)
                for p in listed
            ]
            return self._generate(encoded, params, progress)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them, through the model's chat template.

        A conversation is a list of `{"role": ..., "content": ...}`.
        """
        several = isinstance(messages, Sequence) and not isinstance(messages, str)
        several = several and all(isinstance(m, list | tuple) for m in messages)
        conversations: Sequence[Any] = messages if several else [messages]
        with self._lock:
            encoded = [self._chat_template.encode(conversation) for conversation in conversations]
            return self._generate(encoded, params, progress)

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._needs_tokenizer())

    def _needs_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer.json: give token ids, or a tokenizer")
        return self._tokenizer

    def _generate(
        self, prompts: Sequence[tuple[str | None, Any]], params: Params, progress: bool
    ) -> list[RequestOutput]:
        each = one_each(self.default_params if params is None else params, len(prompts))
        ids, requests = [], []
        for index, ((_, prompt), settings) in enumerate(zip(prompts, each, strict=True)):
            tokens = length(f"prompt {index}", prompt, "a text or a list of token ids")
            requests.append(self._capacity.request(index, tokens, settings.max_tokens))
            ids.append(self._format.check(f"prompt {index}", prompt, settings))
        if not requests:
            return []

        capacity = self._capacity
        rows = capacity.rows(len(requests))
        with self._runner.meter.watching():
            self._key, key = jax.random.split(self._key)
            state = BatchState.create(
                [],
                [],
                vocab_size=self._format.vocab_size,
                max_len=capacity.max_model_len,
                key=key,
                batch_size=rows,
                eos_token_ids=self._eos_token_ids,
            )
        self._runner.begin(state, ids, each)
        scheduler = Scheduler(
            requests,
            rows=rows,
            pages=capacity.num_pages,
            step_tokens=capacity.max_num_batched_tokens,
        )
        with tqdm(
            desc="Generating",
            total=sum(request.max_tokens for request in requests),
            unit="token",
            delay=_PROGRESS_AFTER_SECONDS,
            disable=None if progress else True,
            leave=False,
        ) as bar:
            generations = run_to_completion(requests, scheduler, self._runner, bar.update)
        return [
            self._result(text, prompt.tolist(), settings, generation)
            for (text, _), prompt, settings, generation in zip(
                prompts, ids, each, generations, strict=True
            )
        ]

    def _result(
        self, text: str | None, prompt: list[int], params: SamplingParams, generation: Generation
    ) -> RequestOutput:
        tokens = generation.token_ids
        shown = tokens[:-1] if generation.finish_reason == FinishReason.STOP else tokens
        steps = zip(tokens, generation.logprobs, strict=True)
        output = CompletionOutput(
            text=self._tokenizer.continuation(prompt, shown) if self._tokenizer else "",
            token_ids=tokens,
            finish_reason=_REASONS[generation.finish_reason],
            logprobs=None
            if params.logprobs is None
            else [{token: Logprob(logprob=value)} for token, value in steps],
        )
        return RequestOutput(prompt=text, prompt_token_ids=prompt, outputs=[output])


def _as_list(prompts: Any) -> Any:
    return prompts.tolist() if hasattr(prompts, "tolist") else prompts
