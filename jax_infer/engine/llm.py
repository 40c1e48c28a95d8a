"""Prompts in, text out."""

import functools
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_infer.engine import defaults
from jax_infer.engine.adapters import AdapterLibrary, LoRARequest
from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.compilation.jax_cache import use_cache
from jax_infer.engine.handle import RequestHandle, Stream, as_completed, cancel_all, submit
from jax_infer.engine.loading import load_replicas
from jax_infer.engine.options import EngineOptions
from jax_infer.engine.outputs import RequestOutput, Score, Stats, score_of
from jax_infer.engine.replicas import Replicas
from jax_infer.engine.request import (
    Request,
    RequestBuilder,
    TextPrompt,
    TokensPrompt,
    is_conversation,
)
from jax_infer.engine.runner.implementations import choose_all
from jax_infer.engine.speculative.config import SpeculativeConfig
from jax_infer.engine.speculative.loading import with_draft
from jax_infer.keywords import explaining_keywords
from jax_infer.models.interface import Model
from jax_infer.ops.checks import length, on_host, refuse
from jax_infer.ops.implementation import Implementation
from jax_infer.progress import Bar
from jax_infer.sampling import Limits, SamplingParams
from jax_infer.sampling.params import EditableSamplingParams, one_each
from jax_infer.sampling.row_format import RowFormat
from jax_infer.text.chat import Variables, with_variables
from jax_infer.text.messages import Conversation, are_several
from jax_infer.text.user_tokenizer import UserTokenizer

Prompt: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Adapters: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None

_PROGRESS_AFTER_SECONDS = 2


class LLM:
    """A model, its tokenizer, and an engine that generates for many prompts at once.

    The engine runs on a thread of its own. Calls from any thread are safe, and share the batch.

    Args:
        model: A Hugging Face name, a folder with safetensors, or a `jax_infer.models.Model`, which
            generates in evaluation mode.
        revision: A branch, tag or commit of a model on the hub.
        dtype: "auto" is the checkpoint's on a GPU and float32 on a CPU.
        state_dtype: Of the states that Mamba2 and delta nets keep: float32 by default.
        max_model_len: The most tokens of a prompt and its output together. By default, the
            model's own limit, as far as the cache can hold it.
        max_num_seqs: The most requests that run at once: 256 on a GPU, 16 on a CPU.
        max_num_batched_tokens: The most tokens in a step: 8,192 on a GPU, 2,048 on a CPU. A longer
            prompt is read in chunks.
        kv_cache_bytes: The most memory for the KV cache and those states together: half of what
            is free on a GPU, 1 GiB on a CPU. Fewer requests run at once if their states need more.
        gpu_memory_utilization: In its place, the share of JAX's memory on a GPU that the weights
            and the caches may take together. It has no effect on a CPU.
        enable_prefix_caching: Reuse what earlier requests computed for the start of a prompt.
        data_parallel_size: Run so many replicas of the model, each on local devices of its own. The
            limits above are for each replica.
        tensor_parallel_size: Each replica is divided over so many local devices.
        tokenizer: A name or folder to take the tokenizer from, in place of the model's.
        mesh: In place of those two, the devices to divide one replica over. `kv_cache_bytes` is for
            each device.
        seed: Makes requests without a seed of their own repeat from run to run.
        limits: How much one request's settings may hold.
        implementation: "pallas" and "interpret" use each kernel that admits the model's shapes.
        compilation_cache: A folder to keep compiled programs in, so that later processes start
            sooner. It also becomes JAX's persistent compilation cache, for the whole process.
        speculative_config: Guess several tokens and check them in one step, with the same output:
            `{"method": "ngram"}`, or a "model" and the "method" "draft_model" or "eagle3".
            docs/speculation.md lists the other keys.
        quantization: "fp8" rounds the layers' 16-bit matrices to FP8, now and in `update_weights`.
        kv_cache_dtype: "fp8" holds nearly twice as many tokens, with rounded keys and values.
        enable_lora: Lets each request have a LoRA adapter, by `lora_request`.
        max_lora_rank: The highest rank of any adapter.
        max_loras: How many different adapters can run at once. Requests for others wait.
    """

    @explaining_keywords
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
        gpu_memory_utilization: float | None = None,
        enable_prefix_caching: bool = True,
        data_parallel_size: int = 1,
        tensor_parallel_size: int = 1,
        speculative_config: Mapping[str, Any] | None = None,
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        enable_lora: bool = False,
        max_lora_rank: int = 16,
        max_loras: int = 4,
    ) -> None:
        speculation = None
        if speculative_config is not None:
            speculation = SpeculativeConfig.parse(speculative_config)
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
            gpu_memory_utilization=gpu_memory_utilization,
            enable_prefix_caching=enable_prefix_caching,
            data_parallel_size=data_parallel_size,
            tensor_parallel_size=tensor_parallel_size,
            speculation=speculation,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            enable_lora=enable_lora,
            max_lora_rank=max_lora_rank,
            max_loras=max_loras,
        )
        folder = None if compilation_cache is None else use_cache(compilation_cache)
        replicas = [with_draft(replica, options) for replica in load_replicas(model, options)]
        weights = [replica.place_weights() for replica in replicas]  # before free memory is counted
        first, devices = replicas[0], [replica.devices for replica in replicas]
        running = first.draft.pair(first.model, first.draft.model) if first.draft else first.model
        with first.devices.scope():
            capacity = Capacity.plan(running, devices, first.max_model_len, options)
            chosen = choose_all(
                implementation, running, first.info.vocab_size, capacity, first.devices.tp
            )

        self._checkpoint, self._generation_config = first.checkpoint, first.generation_config
        self._tokenizer = first.tokenizer(tokenizer, capacity.max_model_len)
        eos = first.eos_token_ids(self._tokenizer)
        row_format = RowFormat(first.info.vocab_size, capacity.max_model_len, limits, eos)
        self._row_format = row_format
        self._builder = RequestBuilder(
            capacity, row_format, self._tokenizer, caches_prefixes=enable_prefix_caching
        )
        self._adapters = AdapterLibrary(first.adapters, capacity.adapter_slots)

        seed = secrets.randbits(64) if options.seed is None else options.seed
        self._replicas = Replicas.start(
            replicas, weights, chosen, capacity, row_format, seed, folder
        )
        self._implementations = chosen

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
    def max_model_len(self) -> int:
        """The most tokens of a prompt and its output together."""
        return self._row_format.max_len

    @property
    def stats(self) -> Stats:
        """Added up over the replicas."""
        return self._replicas.stats()

    @property
    def weight_version(self) -> int:
        """How often `update_weights` has succeeded."""
        return self._replicas.cores[0].weight_version

    def get_default_sampling_params(self) -> SamplingParams:
        """As in vLLM: a copy of `default_params` that can be assigned to, for a plain prompt."""
        return EditableSamplingParams(**vars(defaults.for_plain_prompts(self.default_params)))

    def get_tokenizer(self) -> UserTokenizer:
        return self._user_tokenizer

    @explaining_keywords
    def submit(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Variables = None,
        lora_request: LoRARequest | None = None,
    ) -> RequestHandle:
        """Check a text, a list of token ids or a conversation, and queue it, without waiting."""
        (handle,) = self._submit(
            self._one_request(prompt, params, chat_template_kwargs), lora_request
        )
        return handle

    @explaining_keywords
    def submit_all(
        self,
        prompts: Sequence[Prompt | Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Variables = None,
        lora_request: Adapters = None,
    ) -> list[RequestHandle]:
        """As `submit` for each, except that all are checked first and then queued together.

        So they are batched the same way in every run, whereas separate calls race with the engine.
        """
        if isinstance(prompts, str | Mapping):
            raise refuse("prompts", "a list of prompts", prompts)
        length("prompts", prompts, "a list of prompts")
        return self._submit(
            self._requests(_as_list(prompts), params, chat_template_kwargs), lora_request
        )

    @explaining_keywords
    def check(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Variables = None,
        lora_request: LoRARequest | None = None,
    ) -> list[int]:
        """The prompt's token ids, or the `ValueError` that `submit` would raise. Nothing runs."""
        (request,) = self._one_request(prompt, params, chat_template_kwargs)
        self._adapters.one_each([lora_request], 1)
        return list(request.prompt.tolist())

    @explaining_keywords
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        progress: bool = True,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Continue each prompt, a text or a list of token ids. Results come in the same order.

        `params` is one `SamplingParams` or one a prompt, and so is `lora_request`. Every prompt is
        checked before any work starts. With `progress`, long work shows a bar if standard error is
        a terminal. `sampling_params` and `use_tqdm` are vLLM's names for `params` and `progress`.
        """
        params = _either(params, sampling_params)
        requests = self._requests(_one_or_more("prompts", prompts), params, None)
        return _results(self._submit(requests, lora_request), progress and use_tqdm)

    @explaining_keywords
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Variables = None,
        progress: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them, through the model's chat template.

        A conversation is a list of `{"role": ..., "content": ...}`. Other arguments are as for
        `generate`, or:

        Args:
            chat_template_kwargs: The template's variables, such as `{"enable_thinking": False}`.
            tools: The JSON schemas of functions that the model may call.
            chat_template: The text of a Jinja template, in place of the model's.
            add_generation_prompt: End the prompt with the start of an assistant's turn. This is the
                default, unless the next is set.
            continue_final_message: Go on from the end of the last message's content.
        """
        variables = with_variables(
            chat_template_kwargs,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        conversations: Sequence[Any] = messages if are_several(messages) else [messages]
        params = _either(params, sampling_params)
        requests = self._requests(
            conversations, params, variables, are_chats=True, template=chat_template
        )
        return _results(self._submit(requests, lora_request), progress and use_tqdm)

    @explaining_keywords
    def score(
        self,
        contexts: Prompt | Sequence[Prompt | Conversation],
        continuations: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        chat_template_kwargs: Variables = None,
        progress: bool = True,
        lora_request: Adapters = None,
    ) -> list[Score]:
        """How likely each continuation is after its context. One context may serve them all.

        A pair may fill `max_model_len`. Logits are computed only for the continuation's tokens, and
        the prefix cache lets pairs share their context.
        """
        before = _one_or_more("contexts", contexts)
        after = _one_or_more("continuations", continuations)
        requests = self._builder.build_for_scoring(before, after, chat_template_kwargs)
        return list(map(score_of, _results(self._submit(requests, lora_request), progress)))

    @explaining_keywords
    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Variables = None,
        lora_request: LoRARequest | None = None,
    ) -> Stream:
        """Continue one prompt, or answer one conversation, a piece of text at a time.

        The pieces add up to the text that `generate` or `chat` would give. The request starts
        now, and leaving the loop over the stream frees it.
        """
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer.json, and a stream of text needs one")
        if isinstance(params, SamplingParams) and params.n > 1:
            raise refuse("n", "1 for a stream, which is one text", params.n)
        return Stream(
            self.submit(
                prompt, params, chat_template_kwargs=chat_template_kwargs, lora_request=lora_request
            )
        )

    def warmup(self, *, progress: bool = True) -> None:
        """Compile every program now, so that no later call compiles any.

        Without it, each is compiled when it is first needed. With `progress`, a bar shows if
        standard error is a terminal. Unless `max_model_len` was given, a sequence that passes 8,192
        tokens needs further programs.
        """
        self._replicas.warm_up(progress=progress, grammars=self._tokenizer is not None)

    def update_weights(self, state: Mapping[Any, Any] | Model) -> None:
        """Generate with other weights from now on. No step is compiled again.

        `state` is an `nnx.State` with some or all of the model's arrays, its pure dict, or a model.
        If any name, shape or dtype differs, nothing is updated. Its arrays are never donated, and
        stay on the devices. Requests that are under way are prefilled again. If the last update
        restarted them too, this one waits until they have drawn a token.
        """
        self._replicas.update_weights(state)

    def release_cache(self) -> None:
        """Free the device's memory of all but the weights, until a call needs it again.

        Requests that are under way go on as if preempted, once someone waits for one.
        """
        self._replicas.release_cache()

    @explaining_keywords
    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Requests that are under way go on. Always gives True."""
        self._replicas.reset_prefix_cache()
        return True

    @functools.cached_property
    def _user_tokenizer(self) -> UserTokenizer:
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer.json: give LLM a tokenizer")
        return UserTokenizer(self._tokenizer)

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

    def _submit(self, requests: list[Request], lora_request: Adapters) -> list[RequestHandle]:
        adapters = self._adapters.one_each(lora_request, len(requests))
        requests = list(map(Request.with_adapter, requests, adapters))
        return submit(requests, self._replicas, self._tokenizer)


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
            for handle in as_completed(handles):
                handle.result()  # which makes its text now, while the device is still busy
                bar.update()
    except BaseException:  # such as Ctrl-C
        cancel_all(handles)
        raise
    return [handle.result() for handle in handles]


def _either(params: Params, sampling_params: Params) -> Params:
    if params is not None and sampling_params is not None:
        raise TypeError("params and sampling_params are one argument: give only one of them")
    return sampling_params if params is None else params


def _one_or_more(name: str, prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    length(name, prompts, "a text, a list of token ids, or a list of those")
    listed = list(_as_list(prompts))
    is_one = listed and (isinstance(listed[0], int) or getattr(listed[0], "ndim", None) == 0)
    return [listed] if is_one else listed


def _as_list(prompts: Any) -> Any:
    return on_host("prompts", prompts).tolist() if hasattr(prompts, "tolist") else prompts
