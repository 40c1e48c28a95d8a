"""Prompts in, text out."""

import functools
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_infer.checkpoint.files import Checkpoint
from jax_infer.engine import defaults
from jax_infer.engine.capacity import Capacity
from jax_infer.engine.core import EngineCore
from jax_infer.engine.handle import RequestHandle, Stream, as_completed, cancel_all, submit
from jax_infer.engine.loading import load
from jax_infer.engine.options import EngineOptions
from jax_infer.engine.outputs import RequestOutput, Stats
from jax_infer.engine.request import Request, RequestBuilder, is_conversation
from jax_infer.engine.runner.compilation_cache import use_cache
from jax_infer.engine.runner.implementations import choose_all
from jax_infer.engine.runner.model_runner import ModelRunner
from jax_infer.engine.runner.weights import Weights
from jax_infer.models.interface import Model
from jax_infer.ops.checks import length, on_host, refuse, token_id_set
from jax_infer.ops.implementation import Implementation
from jax_infer.progress import Bar
from jax_infer.sampling import Limits, SamplingParams
from jax_infer.sampling.params import one_each
from jax_infer.sampling.row_format import RowFormat
from jax_infer.text.chat import Variables
from jax_infer.text.messages import Conversation
from jax_infer.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None

_PROGRESS_AFTER_SECONDS = 2


class LLM:
    """A model, its tokenizer, and an engine that generates for many prompts at once.

    The engine runs on a thread of its own. Calls from any thread are safe, and share the batch.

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
        options = EngineOptions(
            revision=revision,
            dtype=dtype,
            state_dtype=state_dtype,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_bytes=kv_cache_bytes,
            implementation=implementation,
            compilation_cache=compilation_cache,
            tokenizer=tokenizer,
            mesh=mesh,
            seed=seed,
            limits=limits,
        )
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
        self._row_format = row_format = RowFormat(info.vocab_size, longest, limits, eos)
        with devices.scope():
            weights = Weights(loaded.model, devices, is_laid_out=loaded.checkpoint is not None)
            capacity = Capacity.plan(loaded.model, devices, longest, options)
            chosen = choose_all(implementation, loaded.model, info.vocab_size, capacity)
            runner = ModelRunner(weights, info, devices, chosen, capacity, row_format)
        seeds = devices.all_gather(secrets.randbits(64) if options.seed is None else options.seed)
        self._builder = RequestBuilder(capacity, row_format, self._tokenizer)
        self._implementations, self._core = chosen, EngineCore(runner, capacity, seeds[0])

    @functools.cached_property
    def default_params(self) -> SamplingParams:
        """What applies when a call gives no `params`: the checkpoint's generation_config.json.

        Where `max_tokens` is None, a chat runs to the end of its turn, and a plain prompt that
        comes without `params` gets 16 tokens.
        """
        # Worked out only now, so that a fault in the file cannot stop a caller with own params.
        if self._checkpoint is None:
            return defaults.NO_TOKEN_LIMIT
        rows, given = self._row_format, self._generation_config
        model = rows.vocab_size, rows.eos_token_ids, rows.limits
        return defaults.default_params(self._checkpoint, given, *model)

    @property
    def implementations(self) -> dict[str, Implementation]:
        """The implementation that each op with a kernel got, by the op's name."""
        return dict(self._implementations)

    @property
    def stats(self) -> Stats:
        return self._core.stats()

    def submit(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Variables = None,
    ) -> RequestHandle:
        """Check a text, a list of token ids or a conversation, and queue it, without waiting."""
        (handle,) = self._submit(self._one_request(prompt, params, chat_template_kwargs))
        return handle

    def submit_all(
        self,
        prompts: Sequence[Prompt | Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Variables = None,
    ) -> list[RequestHandle]:
        """As `submit` for each, except that all are checked first and then queued together.

        So they are batched the same way in every run, whereas separate calls race with the engine.
        """
        if isinstance(prompts, str):
            raise refuse("prompts", "a list of prompts", prompts)
        length("prompts", prompts, "a list of prompts")
        return self._submit(self._requests(_as_list(prompts), params, chat_template_kwargs))

    def check(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Variables = None,
    ) -> list[int]:
        """The prompt's token ids, or the `ValueError` that `submit` would raise. Nothing runs."""
        (request,) = self._one_request(prompt, params, chat_template_kwargs)
        return list(request.prompt.tolist())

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
        return _results(self._submit(self._requests(listed, params, None)), progress)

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
        requests = self._requests(conversations, params, chat_template_kwargs, are_chats=True)
        return _results(self._submit(requests), progress)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Variables = None,
    ) -> Stream:
        """Continue one prompt, or answer one conversation, a piece of text at a time.

        The pieces add up to the text that `generate` or `chat` would give. The request starts
        now, and leaving the loop over the stream frees it.
        """
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer.json, and a stream of text needs one")
        if isinstance(params, SamplingParams) and params.n > 1:
            raise refuse("n", "1 for a stream, which is one text", params.n)
        return Stream(self.submit(prompt, params, chat_template_kwargs=chat_template_kwargs))

    def warmup(self, *, progress: bool = True) -> None:
        """Compile every program now, so that no later call compiles any.

        Without it, each is compiled when it is first needed. With `progress`, a bar shows if
        standard error is a terminal.
        """
        self._core.warm_up(progress=progress)

    def update_weights(self, state: Mapping[Any, Any] | Model) -> None:
        """Generate with other weights from now on. No step is compiled again.

        `state` is an `nnx.State` with all of the model's parameters, its pure dict, or a model. If
        any name, shape or dtype differs, nothing is updated. Its arrays are never donated, and stay
        on the devices. Requests that are under way go on as if they had been preempted.
        """
        self._core.update_weights(state)

    def release_cache(self) -> None:
        """Free the device's memory of all but the weights, until a call needs it again.

        Requests that are under way go on as if preempted, once someone waits for one.
        """
        self._core.release_cache()

    def _one_request(self, prompt: Any, params: Any, variables: Variables) -> list[Request]:
        if not isinstance(params, SamplingParams | None):
            raise refuse("params", "a SamplingParams", params)
        if (
            isinstance(prompt, list | tuple)
            and prompt
            and isinstance(prompt[0], str | list | tuple)
        ):
            raise refuse("prompt", "one text, list of token ids or conversation", prompt)
        return self._requests([prompt], params, variables, name="the prompt")

    def _requests(
        self, prompts: Sequence[Any], params: Params, variables: Variables, **options: Any
    ) -> list[Request]:
        if params is None:
            chat, plain = self.default_params, defaults.for_plain_prompts(self.default_params)
            params = [chat if is_conversation(prompt) else plain for prompt in prompts]
        return self._builder.build(prompts, one_each(params, len(prompts)), variables, **options)

    def _submit(self, requests: list[Request]) -> list[RequestHandle]:
        return submit(requests, self._core, self._tokenizer)


def _results(handles: list[RequestHandle], progress: bool) -> list[RequestOutput]:
    try:
        with Bar(
            desc="Generating",
            total=len(handles),
            unit="prompt",
            delay=_PROGRESS_AFTER_SECONDS,
            disable=None if progress else True,
            leave=False,
        ) as bar:
            for _ in as_completed(handles):
                bar.update()
    except BaseException:  # such as Ctrl-C
        cancel_all(handles)
        raise
    return [handle.result() for handle in handles]


def _as_list(prompts: Any) -> Any:
    return on_host("prompts", prompts).tolist() if hasattr(prompts, "tolist") else prompts
