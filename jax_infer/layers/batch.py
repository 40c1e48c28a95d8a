"""What a model is given: one packed run of tokens."""

import dataclasses
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, Int32

from jax_infer import ops
from jax_infer.ops.attention.kv_cache import PAGE_SIZE
from jax_infer.ops.batch.packing import checked_lengths
from jax_infer.ops.checks import Arguments
from jax_infer.ops.implementation import Implementation
from jax_infer.parallel.tensor_parallel import TensorParallel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WindowKVCache(ops.KVCache):
    """The engine takes back the pages before a sequence's window, so they have their own table."""

    window: int = dataclasses.field(metadata={"static": True}, kw_only=True)


class CacheIndices(NamedTuple):
    """Where a step's sequences lie in the caches."""

    slots: Int32[Array, "tokens"]  # for each token's keys and values, or -1
    page_table: Int32[Array, "rows max_pages"]
    seq_lens: Int32[Array, "rows"]  # including this step's tokens, and 0 for an idle row
    state_slots: Int32[Array, "rows"]  # for each row's recurrent states, or -1
    resumes: Bool[Array, "rows"]  # False for a new sequence, whose recurrent states start at zero
    window_slots: Int32[Array, "tokens"] | None = None  # these two are for a `WindowKVCache`
    window_table: Int32[Array, "rows max_pages"] | None = None


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """How the layers run. An op that is not named gets its default implementation."""

    implementations: tuple[tuple[str, Implementation], ...] = ()
    tp: TensorParallel = TensorParallel()  # noqa: RUF009 (it is frozen)
    shared_prefixes: bool = False  # for `paged_attention`
    attends_by_token: bool = False  # then the page table and `seq_lens` have a row for each token
    has_windows: bool = False  # then every other column of a page table is for a `WindowKVCache`
    # The `id` of each weight that is an argument of the engine's program, which no kernel writes
    constant_ids: frozenset[int] = frozenset()

    def using(self, op: str, limit: str | None = None) -> Implementation | None:
        """XLA, if the caller's shapes are past a `limit` of the op's kernel."""
        return "xla" if limit else dict(self.implementations).get(op)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A pytree of many sequences' tokens, packed end to end. In the engine, only the uncached ones.

    Attributes:
        token_ids: Padding has 0.
        positions: Each token's place in its whole sequence, and -1 for padding.
        segment_ids: Each token's sequence, and -1 for padding.
    """

    token_ids: Int32[Array, "tokens"]
    positions: Int32[Array, "tokens"]
    segment_ids: Int32[Array, "tokens"]
    _lengths: Int32[Array, "rows"] | None  # None on a decode step, where token i is row i's
    _cache_indices: CacheIndices | None = None  # None without caches
    _execution: ExecutionConfig = dataclasses.field(
        default=ExecutionConfig(), metadata={"static": True}
    )
    _adapter_slots: Int32[Array, "rows"] | None = None  # -1 for a row without an adapter

    @classmethod
    def pack(
        cls, token_ids: Int[ArrayLike, "tokens"], lengths: Int[ArrayLike, "sequences"]
    ) -> Self:
        """Whole sequences that lie one after another, for a model without caches, as in training.

        The tokens after them are padding. Both arguments may be traced.

        >>> Batch.pack([7, 8, 9, 0], [2, 1]).positions
        Array([ 0,  1,  0, -1], dtype=int32)
        """
        check = Arguments()
        ids = check.indices("token_ids", token_ids, "tokens", low=-1)
        check.nonempty("token_ids", "tokens")
        counts = checked_lengths(check, "lengths", lengths, "sequences", "tokens", len(ids))
        check.nonempty("lengths", "sequences")
        segments = ops.segment_ids(counts, len(ids))
        positions = ops.segment_positions(counts, len(ids))
        return cls(jnp.where(segments < 0, 0, ids), positions, segments, jnp.asarray(counts))

    def _cache_indices_for(self, cache: object, kind: Any) -> CacheIndices | None:
        """The cache indices. Raises unless the layer got both them and a cache, or neither."""
        if not isinstance(cache, type(None) if self._cache_indices is None else kind):
            wanted = (
                "its own, from its create_cache" if self._cache_indices else "None, for Batch.pack"
            )
            raise ValueError(f"a layer's cache must be {wanted}, got {type(cache).__name__}")
        if isinstance(cache, WindowKVCache) and (indices := self._cache_indices):
            slots, table = cast(Any, (indices.window_slots, indices.window_table))
            return indices._replace(slots=slots, page_table=table)
        return self._cache_indices


def cached_batch(
    token_ids: Int32[Array, "tokens"],
    query_lens: Int32[Array, "rows"] | None,
    seq_lens: Int32[Array, "rows"],
    page_table: Int32[Array, "rows max_pages"],
    state_slots: Int32[Array, "rows"],
    execution: ExecutionConfig,
) -> Batch:
    """The last `query_lens` tokens of each row, whose earlier ones are in the caches.

    Without `query_lens` it is a decode step, and token i is row i's. An idle row has length 0.
    """
    if query_lens is None:
        positions = cached = seq_lens - 1
        rows = jnp.arange(len(seq_lens), dtype=jnp.int32)
    else:
        cached, total, using = seq_lens - query_lens, len(token_ids), execution.using("segment_ids")
        rows = ops.segment_ids(query_lens, total, implementation=using)
        positions = ops.segment_positions(query_lens, total, cached=cached, implementation=using)
    pages = _page_indices(page_table, rows, positions, execution)
    indices = CacheIndices(seq_lens=seq_lens, state_slots=state_slots, resumes=cached > 0, **pages)
    segments = jnp.where(positions < 0, -1, rows)
    return Batch(jnp.maximum(token_ids, 0), positions, segments, query_lens, indices, execution)


def padded_batch(
    token_ids: Int32[Array, "rows width"],
    starts: Int32[Array, "rows"],
    counts: Int32[Array, "rows"],
    page_table: Int32[Array, "rows max_pages"],
    state_slots: Int32[Array, "rows"],
    execution: ExecutionConfig,
) -> Batch:
    """A few tokens of each row, from position `starts` on. Those after `counts` are padding.

    So few would waste most of a prefill's tile, so attention takes each token as a row of a decode
    step. To a recurrent layer, a row is two sequences: its tokens, and its padding with no slot.
    """

    def with_padding(of_tokens: jax.Array, of_padding: ArrayLike) -> jax.Array:
        return jnp.stack([of_tokens, jnp.broadcast_to(of_padding, starts.shape)], axis=1).ravel()

    width = token_ids.shape[1]
    rows, offsets = jnp.divmod(jnp.arange(token_ids.size, dtype=jnp.int32), width)
    is_token = offsets < counts[rows]
    positions = jnp.where(is_token, starts[rows] + offsets, -1)
    indices = CacheIndices(
        seq_lens=positions + 1,
        state_slots=with_padding(state_slots, -1),
        resumes=with_padding(starts > 0, False),
        **_page_indices(page_table[rows], jnp.arange(len(rows)), positions, execution),
    )
    return Batch(
        jnp.where(is_token, jnp.maximum(token_ids.ravel(), 0), 0),
        positions,
        jnp.where(is_token, rows, -1),
        with_padding(counts, width - counts),
        indices,
        dataclasses.replace(execution, attends_by_token=True),
    )


def _page_indices(
    table: jax.Array, rows: jax.Array, positions: jax.Array, execution: ExecutionConfig
) -> dict[str, jax.Array]:
    """Those fields of `CacheIndices`. With windows, the table's odd columns are their pages."""
    if not execution.has_windows:
        return {"slots": _slots(table, rows, positions), "page_table": table}
    full, window = table[:, ::2], table[:, 1::2]
    of_windows = {"window_slots": _slots(window, rows, positions), "window_table": window}
    return {"slots": _slots(full, rows, positions), "page_table": full} | of_windows


def _slots(page_table: jax.Array, rows: jax.Array, positions: jax.Array) -> jax.Array:
    page, offset = jnp.divmod(positions, PAGE_SIZE)
    return jnp.where(positions < 0, -1, page_table[rows, page] * PAGE_SIZE + offset)


def check_batch(batch: object) -> None:
    if not isinstance(batch, Batch):
        raise ValueError(
            f"batch must be a Batch, got {type(batch).__name__}: make one from token ids with "
            "jax_infer.models.Batch.pack(token_ids, lengths)"
        )
