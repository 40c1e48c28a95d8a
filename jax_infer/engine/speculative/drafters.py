"""The ways to guess a row's next tokens. Each wraps the target, and is the engine's model.

A draft's caches have the same page numbers and state slots as the target's. But a plain step leaves
them alone, so a drafter costs next to nothing while it is not in use. Before it guesses, it has to
catch up on the tokens that it has missed.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jax_infer import ops
from jax_infer.engine.runner.step import logits_of
from jax_infer.engine.speculative import features, states
from jax_infer.engine.speculative.inputs import DraftInputs, RoundShape
from jax_infer.layers.base import CacheSize
from jax_infer.layers.batch import Batch, ExecutionConfig, cached_batch, padded_batch
from jax_infer.models.eagle3 import Eagle3
from jax_infer.ops.sampling.sample_rows import UNREPORTED, Rows, SampleInputs, sample_rows


class Caches(NamedTuple):
    target: Any
    draft: Any = ()
    features: Any = ()


class Drafter(nnx.Module):
    """To a plain step, this is the target."""

    def __init__(self, target: Any, draft: Any) -> None:
        self.target, self.draft = target, draft

    def __call__(self, batch: Batch, caches: Caches) -> tuple[jax.Array, Caches]:
        hidden, updated = self.target(batch, caches.target)
        return hidden, caches._replace(target=updated)

    def logits(self, hidden: jax.Array) -> Any:
        return self.target.logits(hidden)

    def create_caches(self, size: CacheSize) -> Caches:
        return Caches(self.target.create_caches(size))

    def propose(
        self,
        rows: Rows,
        inputs: DraftInputs,
        caches: Caches,
        shape: RoundShape,
        execution: ExecutionConfig,
    ) -> tuple[jax.Array, Caches]:
        """Each row's next tokens. A shorter draft is padded with -1."""
        raise NotImplementedError


class NgramDrafter(Drafter):
    def __init__(self, target: Any, draft: None, *, min_ngram: int, max_ngram: int) -> None:
        super().__init__(target, draft)
        self.min_ngram, self.max_ngram = min_ngram, max_ngram

    def propose(
        self,
        rows: Rows,
        inputs: DraftInputs,
        caches: Caches,
        shape: RoundShape,
        execution: ExecutionConfig,
    ) -> tuple[jax.Array, Caches]:
        sizes = {"min_ngram": self.min_ngram, "max_ngram": self.max_ngram}
        return ops.ngram_draft(rows.token_ids, rows.seq_len, shape.num_drafts, **sizes), caches


class ModelDrafter(Drafter):
    """A smaller model samples with the row's own settings and noise, so that it often agrees."""

    shift = 0  # at position i, the draft reads the token at i + shift

    def __init__(self, target: Any, draft: Any, *, vocab_size: int, draft_vocab_size: int) -> None:
        super().__init__(target, draft)
        self.vocab_size, self.draft_vocab_size = vocab_size, draft_vocab_size

    def create_caches(self, size: CacheSize) -> Caches:
        # A draft may lag far behind the target's windows, so it keeps all its pages.
        own = self.draft.create_caches(size._with_windows(0, pages=0))
        return Caches(self.target.create_caches(size), own)

    def catch_up(
        self,
        token_ids: jax.Array,
        inputs: DraftInputs,
        caches: Caches,
        tokens: int,
        execution: ExecutionConfig,
    ) -> Caches:
        """Prefill the draft's caches from the rows' histories, with so many `tokens` at most."""

        def batch_of(inputs: DraftInputs) -> Batch:
            places = inputs.stops, inputs.page_table, inputs.state_slots
            blank = jnp.zeros(tokens, jnp.int32)
            return cached_batch(blank, inputs.stops - inputs.starts, *places, execution)

        return self._read(execution.tp.shard_map(batch_of)(inputs), token_ids, caches)[1]

    def propose(
        self,
        rows: Rows,
        inputs: DraftInputs,
        caches: Caches,
        shape: RoundShape,
        execution: ExecutionConfig,
    ) -> tuple[jax.Array, Caches]:
        """One pass reads the tokens that the last round added. Each later guess takes another."""

        def tiled(x: jax.Array, fill: int = 0) -> jax.Array:
            padding = [(0, -len(x) % shape.tile)] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(x, padding, constant_values=fill)

        size, width, limit = shape.rows, shape.width, self.draft.max_positions
        is_drafting = rows.live & (rows.seq_len - self.shift <= limit)
        lags = jnp.where(is_drafting, rows.seq_len - self.shift - inputs.starts, 0)
        blank, places = jnp.zeros((size, width), jnp.int32), (inputs.page_table, inputs.state_slots)
        batch = padded_batch(blank, inputs.starts, lags, *places, execution)
        hidden, caches = self._read(batch, rows.token_ids, caches)
        hidden = hidden[tiled(jnp.arange(size, dtype=jnp.int32) * width + jnp.maximum(lags - 1, 0))]
        rows = rows.with_integers(reported=jnp.full_like(lags, UNREPORTED))
        first, rows = self._draw(hidden, rows, is_drafting, execution)
        page_table = tiled(inputs.page_table)

        def next_guess(carry: tuple[Any, ...], _: None) -> Any:
            token, hidden, rows, draft_caches = carry
            drafter = nnx.clone(self)  # Flax's transforms refuse a module from outside the scan
            length = rows.seq_len - self.shift
            goes_on = (token >= 0) & rows.live & (length <= limit)
            seq_lens = tiled(jnp.where(goes_on, length, 0))
            slots = tiled(jnp.where(goes_on, jnp.arange(size, dtype=jnp.int32), -1), -1)
            batch = cached_batch(tiled(token), None, seq_lens, page_table, slots, execution)
            hidden, draft_caches = drafter._forward(batch, hidden, draft_caches)
            token, rows = drafter._draw(hidden, rows, goes_on, execution)
            return (token, hidden, rows, draft_caches), token

        # A wrong guess in the KV cache is overwritten later, but one in a state would stay.
        start = first, hidden, rows, states.copied(caches.draft, inputs.state_slots)
        (*_, draft_caches), later = lax.scan(next_guess, start, length=shape.num_drafts - 1)
        caches = caches._replace(draft=states.restored(draft_caches, caches.draft))
        return jnp.column_stack([first, later.T]), caches

    def _read(self, batch: Batch, token_ids: jax.Array, caches: Caches) -> tuple[jax.Array, Caches]:
        """Run the draft at a batch's positions, on the tokens that the histories have there."""
        ids = token_ids[batch.segment_ids, batch.positions + self.shift]
        batch = dataclasses.replace(batch, token_ids=jnp.where(batch.positions < 0, 0, ids))
        stored = self._stored_features(batch, caches)
        hidden, draft_caches = self._forward(batch, stored, caches.draft)
        return hidden, caches._replace(draft=draft_caches)

    def _stored_features(self, batch: Batch, caches: Caches) -> Any:
        return None

    def _forward(self, batch: Batch, features: Any, draft_caches: Any) -> Any:
        return self.draft(self._within_vocabulary(batch), draft_caches)

    def _within_vocabulary(self, batch: Batch) -> Batch:
        ids = jnp.clip(batch.token_ids, 0, self.draft_vocab_size - 1)
        return dataclasses.replace(batch, token_ids=ids)

    def _draw(
        self, hidden: jax.Array, rows: Rows, active: jax.Array, execution: ExecutionConfig
    ) -> tuple[jax.Array, Rows]:
        def sample(step: SampleInputs) -> tuple[jax.Array, Rows]:
            choice = execution.using("sample_tokens") or "xla"
            (tokens, *_), rows = sample_rows(step, width=0, choice=choice)
            return tokens, rows

        # Vocabularies may be padded differently.
        logits = logits_of(self.draft, hidden, execution.tp, self.draft_vocab_size)[: len(active)]
        lacking = max(self.vocab_size - self.draft_vocab_size, 0)
        logits = jnp.pad(logits, ((0, 0), (0, lacking)), constant_values=-jnp.inf)
        step = SampleInputs(logits[:, : self.vocab_size], rows, active.astype(jnp.int32), None)
        drawn: tuple[jax.Array, Rows] = execution.tp.shard_map(sample)(step)
        return drawn


class EagleDrafter(ModelDrafter):
    """Every pass of the target also stores the features that the head will need to catch up.

    The head's entry at the end of a page depends on the next page's first token. Sequences that
    share the page use the entry of whichever wrote it, which can only make a guess a little worse.
    """

    shift = 1
    draft: Eagle3

    def __call__(self, batch: Batch, caches: Caches) -> tuple[jax.Array, Caches]:
        hidden_states, updated = self.target.hidden_states(batch, caches.target)
        stored = features.write(caches.features, self.draft.features(hidden_states, batch), batch)
        return hidden_states[-1], caches._replace(target=updated, features=stored)

    def create_caches(self, size: CacheSize) -> Caches:
        stored = features.create(size, self.draft.config.hidden_size, self.draft.dtype)
        return super().create_caches(size)._replace(features=stored)

    def _stored_features(self, batch: Batch, caches: Caches) -> jax.Array:
        return features.read(caches.features, batch, self.draft.config.hidden_size)

    def _forward(self, batch: Batch, features: jax.Array, draft_caches: Any) -> Any:
        batch, is_shared = self._within_vocabulary(batch), self.draft.embed_tokens is None
        embeddings = self.target.embed_tokens(batch.token_ids) if is_shared else None
        return self.draft(batch, features, draft_caches, embeddings=embeddings)
