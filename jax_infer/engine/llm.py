"""Prompts in, text out."""

import dataclasses
import functools
import os
import secrets
import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jax_infer.engine.capacity import Capacity
from jax_infer.engine.chat import ChatTemplate, Conversation
from jax_infer.engine.generation import Generation
from jax_infer.engine.loading import load
from jax_infer.engine.loop import run_to_completion
from jax_infer.engine.results import RequestOutput, Stats
from jax_infer.engine.runner import Runner
from jax_infer.engine.samples import row_settings
from jax_infer.engine.scheduler import Request, Scheduler
from jax_infer.engine.tokenizer import Tokenizer
from jax_infer.models import Llama
from jax_infer.models.checkpoint import Checkpoint
from jax_infer.ops.checks import integer, length, refuse, token_id_set
from jax_infer.ops.implementation import Implementation, choose, choose_where_possible
from jax_infer.sampling import BatchState, Limits, SamplingParams
from jax_infer.sampling.limits import checked_limits
from jax_infer.sampling.params import one_each
from jax_infer.sampling.row_format import RowFormat
from pallas_kernels.slots import limit as sampling_limit

Prompt: TypeAlias = str | Sequence[int]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None

_PROGRESS_AFTER_SECONDS = 2


@dataclasses.dataclass(frozen=True)
class _Work:
    """One call's outputs, each as the scheduler, the runner and the loop see it."""

    requests: list[Request] = dataclasses.field(default_factory=list)
    prompts: list[np.ndarray] = dataclasses.field(default_factory=list)
    params: list[SamplingParams] = dataclasses.field(default_factory=list)
    generations: list[Generation] = dataclasses.field(default_factory=list)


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
        limits: How much one request's settings may hold.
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
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
        implementation: Implementation | None = None,
    ) -> None:
        choose("LLM", implementation)  # fail before the download, not after it
        seed = (
            secrets.randbits(64) if seed is None else integer("seed", seed, low=0, high=2**64 - 1)
        )
        if not isinstance(tokenizer, str | os.PathLike | None):
            raise refuse("tokenizer", "a hub name or a folder", tokenizer)
        checked_limits(limits)
        loaded = load(model, dtype, max_model_len)

        self._tokenizer = None
        if tokenizer is not None:
            self._tokenizer = Tokenizer(Checkpoint(tokenizer))
        elif loaded.checkpoint and loaded.checkpoint.has("tokenizer.json"):
            self._tokenizer = Tokenizer(loaded.checkpoint)
        self._default_params = loaded.default_params
        vocab_size = loaded.model.config.vocab_size
        eos = loaded.eos_token_ids or (self._tokenizer.eos_token_ids() if self._tokenizer else ())
        eos = token_id_set("eos_token_ids", eos, vocab_size)
        self._format = RowFormat(vocab_size, loaded.max_model_len, limits, eos)
        words = jnp.array(divmod(seed, 2**32), jnp.uint32)
        self._key = jax.random.wrap_key_data(words, impl="threefry2x32")
        self._capacity = Capacity.plan(
            loaded.model, loaded.max_model_len, max_num_seqs, max_num_batched_tokens, kv_cache_bytes
        )
        obstacles = loaded.model.kernel_limits() | {"sample_tokens": sampling_limit(vocab_size)}
        self._implementations = {
            op: choose_where_possible(op, implementation, limit) for op, limit in obstacles.items()
        }
        self._runner = Runner(
            loaded.model,
            self._implementations,
            num_pages=self._capacity.num_pages,
            max_batched_tokens=self._capacity.max_num_batched_tokens,
            max_alternatives=limits.logprobs,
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
        samples: dict[int, list[SamplingParams]] = {}  # by identity, as one often serves them all
        work, groups = _Work(), []
        for index, ((_, prompt), settings) in enumerate(zip(prompts, each, strict=True)):
            if id(settings) not in samples:
                samples[id(settings)] = row_settings(settings, self._tokenizer, self._format.limits)
            groups.append(self._add(work, index, prompt, settings, samples[id(settings)]))
        if groups:
            self._run(work, progress)
        return [
            RequestOutput(
                prompt=text,
                prompt_token_ids=group[0].prompt,
                outputs=[generation.output() for generation in group],
                prompt_logprobs=group[0].prompt_logprobs,
            )
            for (text, _), group in zip(prompts, groups, strict=True)
        ]

    def _add(
        self,
        work: _Work,
        index: int,
        prompt: Any,
        params: SamplingParams,
        rows: Sequence[SamplingParams],
    ) -> list[Generation]:
        """Check a prompt, and add a request for each of its outputs."""
        tokens = length(f"prompt {index}", prompt, "a text or a list of token ids")
        request = self._capacity.request(index, tokens, params.max_tokens)
        ids = self._format.check(f"prompt {index}", prompt, rows[0])
        listed = ids.tolist()
        for sample, row in enumerate(rows):
            scored = None if sample else params.prompt_logprobs
            work.requests.append(
                dataclasses.replace(request, index=len(work.requests), prompt_logprobs=scored)
            )
            work.prompts.append(ids)
            work.params.append(row)
            work.generations.append(Generation(listed, params, self._tokenizer))
        return work.generations[-len(rows) :]

    def _run(self, work: _Work, progress: bool) -> None:
        capacity = self._capacity
        rows = capacity.rows(len(work.requests))
        with self._runner.meter.watching():
            self._key, key = jax.random.split(self._key)
            state = BatchState._of(self._format, [], [], size=rows, key=key)
        self._runner.begin(state, work.prompts, work.params)
        scheduler = Scheduler(
            work.requests,
            rows=rows,
            pages=capacity.num_pages,
            step_tokens=capacity.max_num_batched_tokens,
        )
        with tqdm(
            desc="Generating",
            total=sum(request.max_tokens for request in work.requests),
            unit="token",
            delay=_PROGRESS_AFTER_SECONDS,
            disable=None if progress else True,
            leave=False,
        ) as bar:
            run_to_completion(work.generations, scheduler, self._runner, bar.update)


def _as_list(prompts: Any) -> Any:
    return prompts.tolist() if hasattr(prompts, "tolist") else prompts
