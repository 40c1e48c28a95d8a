"""The device's side of the engine: weights, caches and batch state, and the jitted step."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_infer.buckets import Buckets
from jax_infer.engine.capacity import pages_for
from jax_infer.engine.compilations import CompilationMeter
from jax_infer.engine.prompt_logprobs import PromptScores, ScoredPrompt
from jax_infer.engine.scheduler import Step
from jax_infer.engine.step import step
from jax_infer.models import Llama
from jax_infer.ops import KVCache
from jax_infer.ops.implementation import Implementation
from jax_infer.sampling import BatchState, SampleOutput, SamplingParams
from jax_infer.sampling.logprobs import score
from pallas_kernels.logprobs import Scores

_FEWEST_PREFILL_TOKENS = 64
_INSERTS_AT_A_TIME = 32


class Runner:
    """Runs scheduled steps without waiting for their results."""

    def __init__(
        self,
        model: Llama,
        implementations: dict[str, Implementation],
        *,
        num_pages: int,
        max_batched_tokens: int,
        max_alternatives: int,
    ) -> None:
        graph, variables = nnx.split(model)
        # A flat list of arrays is much quicker to dispatch than the model's own tree.
        self._weights, tree = jax.tree.flatten(variables)
        self._create_caches = lambda: model.create_caches(num_pages)
        self._caches: list[KVCache] = jax.block_until_ready(self._create_caches())
        self._token_buckets = Buckets.powers_of_two(
            min(_FEWEST_PREFILL_TOKENS, max_batched_tokens), max_batched_tokens
        )
        self.meter = CompilationMeter()

        def with_weights(weights: list[jax.Array]) -> Llama:
            return nnx.merge(graph, jax.tree.unflatten(tree, weights))

        def engine_step(
            weights: list[jax.Array], *arrays: Any, tokens: int | None, keep_hidden: bool = False
        ) -> Any:
            model = with_weights(weights)
            *results, hidden = step(
                model, *arrays, prefill_tokens=tokens, implementations=implementations
            )
            return *results, hidden if keep_hidden else None

        def score_prompts(
            weights: list[jax.Array],
            hidden: jax.Array,
            places: jax.Array,
            tokens: jax.Array,
            alternatives: jax.Array,
        ) -> Scores:
            logits = with_weights(weights).logits(hidden[places])
            return score(logits, tokens, alternatives, max_alternatives)

        static = ("tokens", "keep_hidden")
        self._step = jax.jit(engine_step, static_argnames=static, donate_argnums=(1, 2))
        self._score = jax.jit(score_prompts)

    def begin(
        self, state: BatchState, prompts: Sequence[np.ndarray], params: Sequence[SamplingParams]
    ) -> None:
        """Take on the checked requests of one call, and the empty state to run them in."""
        self._state, self._prompts, self._params = state, prompts, params
        rows, max_len = state.token_ids.shape
        self._host_page_table = np.full((rows, pages_for(max_len)), -1, np.int32)

    def run(self, plan: Step) -> tuple[SampleOutput, PromptScores | None]:
        with self.meter.watching():
            scored = self._scored_prompts(plan) if plan.prefill else []
            out, hidden = self._launch(plan, keep_hidden=bool(scored))
            if not scored:
                return out, None
            score_chunk = functools.partial(self._score, self._weights, hidden)
            return out, PromptScores(scored, score_chunk, len(hidden))

    def _scored_prompts(self, plan: Step) -> list[ScoredPrompt]:
        scored, start = [], 0
        for request in sorted(plan.requests, key=lambda r: r.row):  # as the step packs them
            if (count := request.prompt_logprobs) is not None:
                prompt = self._prompts[request.index]
                scored.append(ScoredPrompt(request.index, start, prompt, count))
            start += request.prompt_len
        return scored

    def _launch(self, plan: Step, *, keep_hidden: bool) -> tuple[SampleOutput, jax.Array]:
        tokens = None
        if plan.prefill:
            self._admit(plan)
            tokens = self._token_buckets.fit(sum(r.prompt_len for r in plan.requests))
        scheduled = np.zeros(len(self._host_page_table), bool)
        scheduled[[request.row for request in plan.requests]] = True

        # The caches are given away for the step. If it is interrupted, the next makes new ones.
        caches, self._caches = self._caches or self._create_caches(), []
        arrays = self._weights, caches, self._state, self._page_table, scheduled
        out, self._state, self._caches, hidden = self._step(
            *arrays, tokens=tokens, keep_hidden=keep_hidden
        )
        return jax.copy_to_host_async(out), hidden

    def _admit(self, plan: Step) -> None:
        for request in plan.requests:
            self._host_page_table[request.row] = -1
            self._host_page_table[request.row, : len(request.pages)] = request.pages
        self._page_table = jax.device_put(self._host_page_table.copy())
        for start in range(0, len(plan.requests), _INSERTS_AT_A_TIME):
            requests = plan.requests[start : start + _INSERTS_AT_A_TIME]
            self._state = self._state._overwrite(
                [request.row for request in requests],
                [self._prompts[request.index] for request in requests],
                [self._params[request.index] for request in requests],
                size=_INSERTS_AT_A_TIME,
            )
