"""For a mixture of experts: which experts a token goes to, and the way there and back."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, Int, Int32

from jax_infer.ops.batch.segment_ids import segment_ids
from jax_infer.ops.checks import Arguments, flag, integer, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.sharding import whole_on_each_device
from pallas_kernels.matmul import routing as kernel
from pallas_kernels.matmul.grouped_matmul import TILE_ROWS

kernel_limit = kernel.limit

_MOST_EXPERTS = 2**16


def select_experts(
    logits: Float[ArrayLike, "tokens experts"],
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    bias: Float[ArrayLike, "experts"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float32[Array, "tokens top_k"], Int32[Array, "tokens top_k"]]:
    """The weights and the ids of each token's `top_k` experts, from a router's logits.

    The weights are the highest scores, which `renormalize` scales to add up to 1. `bias` is added
    to the scores to choose the experts, but not to weigh them. Ties go to the lower id.

    >>> weights, ids = select_experts([[1.0, 0.0, 1.0, -1.0]], 2)
    >>> print(weights, ids)
    [[0.5 0.5]] [[0 2]]
    """
    check = Arguments()
    logits = check.array("logits", logits, "tokens experts")
    bias = None if bias is None else check.array("bias", bias, "experts")
    top_k = integer("top_k", top_k, low=1, high=logits.shape[1])
    if scoring not in ("softmax", "sigmoid"):
        raise refuse("scoring", "'softmax' or 'sigmoid'", scoring)
    renormalize = flag("renormalize", renormalize)
    choice = choose("select_experts", implementation, limit=kernel_limit(logits.shape[1], top_k))
    return _select(logits, bias, choice, top_k=top_k, scoring=scoring, renormalize=renormalize)


@functools.partial(jax.jit, static_argnames=("choice", "top_k", "scoring", "renormalize"))
def _select(logits: jax.Array, bias: jax.Array | None, choice: Choice, **static: Any) -> Any:
    xla, pallas = (functools.partial(f, **static) for f in (_select_in_xla, kernel.select_experts))
    bias = None if bias is None else bias.astype(jnp.float32)
    return run(choice, xla, pallas, (logits.astype(jnp.float32),), (bias,))


def _select_in_xla(
    logits: jax.Array, bias: jax.Array | None, *, top_k: int, scoring: str, renormalize: bool
) -> tuple[jax.Array, jax.Array]:
    scores = jax.nn.softmax(logits) if scoring == "softmax" else jax.nn.sigmoid(logits)
    _, ids = lax.top_k(logits if bias is None else scores + bias[None], top_k)
    weights = jnp.take_along_axis(scores, ids, axis=1)
    if renormalize:  # every sigmoid may have underflowed
        weights /= jnp.maximum(weights.sum(axis=1, keepdims=True), 1e-20)
    return weights, ids


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertGroups:
    """A pytree that lays tokens out for `grouped_matmul`: a row for each token and its expert.

    Attributes:
        tile_experts: The expert of each tile of rows, in order, and then -1 for the unused tiles.
    """

    tile_experts: Int32[Array, "tiles"]
    _tokens: Int32[Array, "rows"]  # for padding, the number of tokens
    _rows: Int32[Array, "tokens top_k"]  # for no expert, the number of rows
    _choice: Choice = dataclasses.field(metadata={"static": True})

    def dispatch(self, x: Float[ArrayLike, "tokens inputs"]) -> Float[Array, "rows inputs"]:
        """Each row's token, and zeros where an expert's last tile is not full."""
        x = Arguments(tokens=len(self._rows)).array("x", x, "tokens inputs")
        fits = kernel.can_dispatch(x.shape[1], len(self._tokens))
        return _dispatch(x, self._tokens, self._choice if fits else "xla")

    def combine(
        self, y: Float[ArrayLike, "rows outputs"], weights: Float[ArrayLike, "tokens top_k"]
    ) -> Float[Array, "tokens outputs"]:
        """The weighted sum of each token's rows."""
        tokens, top_k = self._rows.shape
        check = Arguments(rows=len(self._tokens), tokens=tokens, top_k=top_k)
        y, weights = (
            check.array("y", y, "rows outputs"),
            check.array("weights", weights, "tokens top_k"),
        )
        return _combine(y, weights, self._rows)


@functools.partial(jax.jit, static_argnames="choice")
def _dispatch(x: jax.Array, tokens: jax.Array, choice: Choice) -> jax.Array:
    return run(choice, _take, kernel.dispatch, (), (x, tokens))


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0)


@jax.jit
@whole_on_each_device
def _combine(y: jax.Array, weights: jax.Array, rows: jax.Array) -> jax.Array:
    weights = jnp.where(rows < len(y), weights.astype(jnp.float32), 0)
    # XLA makes one elementwise kernel of this, whereas a sum along an axis would be a slow one.
    each = (_take(y, own).astype(jnp.float32) for own in rows.T)
    terms = (row * weight[:, None] for row, weight in zip(each, weights.T, strict=True))
    return functools.reduce(jnp.add, terms).astype(y.dtype)


def group_by_expert(
    expert_ids: Int[ArrayLike, "tokens top_k"],
    num_experts: int,
    *,
    tile_rows: int | None = None,
    implementation: Implementation | None = None,
) -> ExpertGroups:
    """Sort the tokens by expert, and pad each expert's to whole tiles. No token is ever dropped.

    Id -1 is no expert, and in a `jax.Array` so is any other that is out of range. `tile_rows` is
    static, and by default about twice an expert's share of the tokens, from 8 to 128. The order of
    an expert's rows depends on the implementation.

    >>> groups = group_by_expert([[2], [0], [2], [2]], 3, tile_rows=2)
    >>> rows = groups.dispatch(jnp.array([[1.0], [2.0], [3.0], [4.0]]))
    >>> print(groups.tile_experts, rows.ravel())
    [0 2 2] [2. 0. 1. 3. 4. 0.]
    """
    check, num_experts = Arguments(), integer("num_experts", num_experts, low=1, high=_MOST_EXPERTS)
    ids = check.indices("expert_ids", expert_ids, "tokens top_k", low=-1, high=num_experts - 1)
    check.nonempty("expert_ids", "tokens", "top_k")
    if tile_rows is None:
        tile_rows = default_tile_rows(ids.size, num_experts)
    tile_rows = integer("tile_rows", tile_rows, low=1, high=4096)
    choice = choose("group_by_expert", implementation, limit=kernel_limit(num_experts, 1))
    experts, tokens, rows = _group(ids, choice, num_experts=num_experts, tile_rows=tile_rows)
    return ExpertGroups(experts, tokens, rows, choice)


def default_tile_rows(choices: int, num_experts: int) -> int:
    """An expert with more tokens than a tile holds has its weights read again."""
    return next((n for n in TILE_ROWS if n * num_experts >= 2 * choices), TILE_ROWS[-1])


@functools.partial(jax.jit, static_argnames=("choice", "num_experts", "tile_rows"))
def _group(ids: jax.Array, choice: Choice, *, num_experts: int, tile_rows: int) -> Any:
    # The most tiles come about if as many experts as possible have one token in their last.
    used = min(num_experts, ids.size)
    tiles = used + (ids.size - used) // tile_rows
    sizes: Any = {"num_experts": num_experts, "tiles": tiles, "tile_rows": tile_rows}
    xla, pallas = (functools.partial(f, **sizes) for f in (_group_in_xla, kernel.group_by_expert))
    return run(choice, xla, pallas, (), (ids,))


def _group_in_xla(
    ids: jax.Array, *, num_experts: int, tiles: int, tile_rows: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    (tokens, top_k), choices = ids.shape, jnp.arange(ids.size, dtype=jnp.int32)
    unused = tiles * tile_rows
    flat = jnp.where((ids < 0) | (ids >= num_experts), num_experts, ids).ravel()
    counts = jnp.zeros(num_experts, jnp.int32).at[flat].add(1, mode="drop")
    tile_counts = (counts + tile_rows - 1) // tile_rows
    padding = tile_counts * tile_rows - counts
    padding_before = jnp.cumsum(padding, dtype=jnp.int32) - padding
    experts, order = lax.sort((flat, choices), num_keys=1, is_stable=True)
    rows = jnp.where(
        experts < num_experts, choices + padding_before.at[experts].get(mode="clip"), unused
    )
    return (
        segment_ids(tile_counts, tiles, implementation="xla"),
        jnp.full(unused, tokens, jnp.int32).at[rows].set(order // top_k, mode="drop"),
        jnp.zeros_like(rows).at[order].set(rows, unique_indices=True).reshape(ids.shape),
    )
