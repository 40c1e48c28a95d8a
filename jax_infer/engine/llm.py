"""Prompts in, text out."""

import functools
import os
import random
import secrets
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_infer.checkpoint.files import Checkpoint
from jax_infer.engine import defaults
from jax_infer.engine.capacity import Capacity
from jax_infer.engine.feed import Key, as_completed
from jax_infer.engine.generation import Caller
from jax_infer.engine.loading import load
from jax_infer.engine.loop import Loop
from jax_infer.engine.outputs import RequestOutput, Stats
from jax_infer.engine.request import Encoded, RequestBuilder
from jax_infer.engine.runner.compilation_cache import use_cache
from jax_infer.engine.runner.implementations import choose_all
from jax_infer.engine.runner.model_runner import ModelRunner
from jax_infer.engine.runner.weights import Weights
from jax_infer.engine.stream import Stream, stream_of
from jax_infer.models.interface import Model
from jax_infer.ops.checks import (
    float_dtype,
    integer,
    length,
    on_host,
    prefixed,
    refuse,
    token_id_set,
)
from jax_infer.ops.implementation import Implementation, choose
from jax_infer.progress import Bar
from jax_infer.sampling import Limits, SamplingParams
from jax_infer.sampling.limits import checked_limits
from jax_infer.sampling.params import one_each
from jax_infer.sampling.row_format import RowFormat
from jax_infer.text.chat import ChatTemplate, Variables
from jax_infer.text.messages import Conversation
from jax_infer.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None

_PROGRESS_AFTER_SECONDS = 2


class LLM:
    """A model, its tokenizer, and an engine that generates for many prompts at once.

    Calls from several threads are safe, and their requests share the batch.

    Args:
        model: A Hugging Face name, a folder with safetensors, or a `jax_infer.models.Model`, which
            generates in evaluation mode.
        revision: A branch, tag or commit of a model on the hub.
        dtype: "auto" is the checkpoint's on a GPU and float32 on a CPU.
        state_dtype: Of the states that Mamba2 layers keep: float32 by default.
        max_model_len: The most tokens of a prompt and its output together. By default, the
            model's own limit or 8,192, whichever is less.
        max_num_seqs: The most requests that run at once: 256 on a GPU, 16 on a CPU.
        max_num_batched_tokens: The most tokens in a step: 8,192 on a GPU, 2,048 on a CPU. A longer
            prompt is read in chunks.
        kv_cache_bytes: The most memory for the KV cache and Mamba2's states together: half of what
            is free on a GPU, 1 GiB on a CPU. Fewer requests run at once if their states need more.
        tokenizer: A name or folder to take the tokenizer from, in place of the model's.
        mesh: Its devices share the model's weights, heads and caches. `kv_cache_bytes` is then
            for each device.
        seed: Makes requests without a seed of their own repeat from run to run.
        limits: How much one request's settings may hold.
        implementation: "pallas" and "interpret" use each kernel that admits the model's shapes.
        compilation_cache: A folder for JAX's persistent compilation cache, so that later processes
            start sooner. JAX has one for the whole process, and this sets it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        revision: str | None = None,
        dtype: DTypeLike = "auto",
        state_dtype: DTypeLike | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        kv_cache_bytes: int | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        mesh: Mesh | None = None,
        seed: int | None = None,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
        implementation: Implementation | None = None,
        compilation_cache: str | os.PathLike[str] | None = None,
    ) -> None:
        choose("LLM", implementation)  # fail before the download, not after it
        seed = None if seed is None else integer("seed", seed, low=0, high=2**64 - 1)
        if not isinstance(tokenizer, str | os.PathLike | None):
            raise refuse("tokenizer", "a hub name or a folder", tokenizer)
        checked_limits(limits)
        states = None if state_dtype is None else float_dtype("state_dtype", state_dtype)
        if compilation_cache is not None:
            use_cache(compilation_cache)
        loaded = load(model, dtype, max_model_len, revision, mesh)

        info, devices, longest = loaded.info, loaded.devices, loaded.max_model_len
        self._checkpoint, self._generation_config = loaded.checkpoint, loaded.generation_config
        self._tokenizer = None
        if tokenizer is not None:
            self._tokenizer = Tokenizer(Checkpoint(tokenizer), longest)
        elif loaded.checkpoint and loaded.checkpoint.has("tokenizer.json"):
            self._tokenizer = Tokenizer(loaded.checkpoint, longest)
        # Tuning a base model often changes the tokenizer's end of sequence and not the config's.
        more_eos = self._tokenizer.eos_token_ids() if self._tokenizer else ()
        eos = *info.eos_token_ids, *(token for token in more_eos if token < info.vocab_size)
        eos = token_id_set("eos_token_ids", eos, info.vocab_size)
        row_format = RowFormat(info.vocab_size, longest, limits, eos)
        with devices.scope():
            weights = Weights(loaded.model, devices, is_laid_out=loaded.checkpoint is not None)
            asked = max_num_seqs, max_num_batched_tokens, kv_cache_bytes, states
            capacity = Capacity.plan(loaded.model, devices, longest, *asked)
            chosen = choose_all(implementation, loaded.model, info.vocab_size, capacity)
            runner = ModelRunner(weights, info, devices, chosen, capacity, row_format)
        seeds = random.Random(devices.all_gather(secrets.randbits(64) if seed is None else seed)[0])
        self._builder = RequestBuilder(capacity, row_format, self._tokenizer, seeds, devices)
        self._implementations, self._loop = chosen, Loop(runner, capacity)
        self._chat_lock = threading.Lock()  # encoding a chat changes its tokenizer's settings

    @functools.cached_property
    def default_params(self) -> SamplingParams:
        """What applies when a call gives no `params`: the checkpoint's generation_config.json.

        Where `max_tokens` is None, a chat runs to the end of its turn, and a plain prompt that
        comes without `params` gets 16 tokens.
        """
        # Worked out only now, so that a fault in the file cannot stop a caller with own params.
        if self._checkpoint is None:
            return defaults.NO_TOKEN_LIMIT
        rows, given = self._builder.row_format, self._generation_config
        model = rows.vocab_size, rows.eos_token_ids, rows.limits
        return defaults.default_params(self._checkpoint, given, *model)

    @property
    def implementations(self) -> dict[str, Implementation]:
        """The implementation that each op with a kernel got, by the op's name."""
        return dict(self._implementations)

    @property
    def stats(self) -> Stats:
        return self._loop.stats()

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
        encoded = _encode_each("prompt", listed, self._encode)
        params = defaults.for_plain_prompts(self.default_params) if params is None else params
        return self._generate("prompt", encoded, params, progress)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Variables = None,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them, through the model's chat template.

        A conversation is a list of `{"role": ..., "content": ...}`. `chat_template_kwargs` sets
        variables of the template, such as Qwen3's `{"enable_thinking": False}`.
        """
        several = isinstance(messages, Sequence) and not isinstance(messages, str)
        several = several and (not messages or any(isinstance(m, list | tuple) for m in messages))
        conversations: Sequence[Any] = messages if several else [messages]
        encode = functools.partial(self._encode_chat, variables=chat_template_kwargs)
        encoded = _encode_each("conversation", conversations, encode)
        params = self.default_params if params is None else params
        return self._generate("conversation", encoded, params, progress)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Variables = None,
    ) -> Stream:
        """Continue one prompt, or answer one conversation, a piece of text at a time.

        The pieces add up to the text that `generate` or `chat` would give. The request is checked
        now, and leaving the loop over the stream frees it.
        """
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer.json, and a stream of text needs one")
        first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
        if params is None:
            params = self.default_params
            params = params if isinstance(first, Mapping) else defaults.for_plain_prompts(params)
        if not isinstance(params, SamplingParams):
            raise refuse("params", "a SamplingParams", params)
        if params.n > 1:
            raise refuse("n", "1 for a stream, which is one text", params.n)
        if isinstance(first, str | list | tuple):
            raise refuse("prompt", "one text, list of token ids or conversation", prompt)
        if isinstance(first, Mapping):
            encoded = self._encode_chat(prompt, chat_template_kwargs)
        elif chat_template_kwargs is None:
            encoded = self._encode(prompt)
        else:
            raise refuse("prompt", "a conversation, to go with chat_template_kwargs", prompt)
        (group,) = self._builder.groups([encoded], [params], Caller(streaming=True))
        return stream_of(group, self._loop)

    def warmup(self, *, progress: bool = True) -> None:
        """Compile every program now, so that no later call compiles any.

        Without it, each is compiled when it is first needed. With `progress`, a bar shows if
        standard error is a terminal.
        """
        self._loop.warm_up(progress=progress)

    def update_weights(self, state: Mapping[Any, Any] | Model) -> None:
        """Generate with other weights from now on. No step is compiled again.

        `state` is an `nnx.State` with all of the model's parameters, its pure dict, or a model. If
        any name, shape or dtype differs, nothing is updated. Its arrays are never donated, and stay
        on the devices. Requests that are under way go on as if they had been preempted.
        """
        self._loop.update_weights(state)

    def release_cache(self) -> None:
        """Free the device's memory of all but the weights, until the next call needs it again.

        Requests that are under way go on as if they had been preempted.
        """
        self._loop.release_cache()

    def _checked_ids(
        self, prompt: Any, params: SamplingParams, is_chat: bool, variables: Variables
    ) -> np.ndarray:
        """For the command's batch jobs, as is `_as_completed`."""
        encoded = self._encode_chat(prompt, variables) if is_chat else self._encode(prompt)
        return self._builder.check(encoded, params)

    def _as_completed(
        self, requests: Iterable[tuple[Key, np.ndarray, SamplingParams]]
    ) -> Generator[tuple[Key, RequestOutput], None, None]:
        caller, intake = Caller(), self._builder
        groups = ((k, intake.groups([(None, ids)], [own], caller)[0]) for k, ids, own in requests)
        return as_completed(groups, caller, self._loop, 2 * intake.capacity.max_num_seqs)

    def _encode(self, prompt: Any) -> Encoded:
        if isinstance(prompt, str):
            return prompt, self._needs_tokenizer().encode(prompt)
        return None, prompt

    def _encode_chat(self, conversation: Any, variables: Variables) -> Encoded:
        with self._chat_lock:
            return self._chat_template.encode(conversation, variables)

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._needs_tokenizer())

    def _needs_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer.json: give token ids, or a tokenizer")
        return self._tokenizer

    def _generate(
        self, kind: str, prompts: Sequence[Encoded], params: Params, progress: bool
    ) -> list[RequestOutput]:
        each = one_each(params, len(prompts))
        groups = self._builder.groups(prompts, each, caller := Caller(), kind)
        generations = [generation for group in groups for generation in group.generations]
        bar = Bar(
            desc="Generating",
            total=sum(generation.end - generation.length for generation in generations),
            unit="token",
            delay=_PROGRESS_AFTER_SECONDS,
            disable=None if progress else True,
            leave=False,
        )
        with bar, self._loop.serving(generations):
            for generation in generations:
                while not generation.over:
                    self._loop.advance(caller)
                    bar.update(caller.settled - bar.n)
                generation.raise_if_failed()
        return [group.result() for group in groups]


def _as_list(prompts: Any) -> Any:
    return on_host("prompts", prompts).tolist() if hasattr(prompts, "tolist") else prompts


def _encode_each(
    kind: str, prompts: Sequence[Any], encode: Callable[[Any], Encoded]
) -> list[Encoded]:
    encoded = []
    for index, prompt in enumerate(prompts):
        with prefixed(f"{kind} {index}"):
            encoded.append(encode(prompt))
    return encoded
