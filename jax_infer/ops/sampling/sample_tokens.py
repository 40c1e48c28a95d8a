"""Temperature, the filters and the draw."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Int32, PRNGKeyArray

from jax_infer.ops import checks
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.sampling import filters
from jax_infer.ops.sharding import has_auto_axes
from pallas_kernels.common.launch import select
from pallas_kernels.sampling import draw
from pallas_kernels.sampling import sample_tokens as kernel
from pallas_kernels.sampling.draw import BLOCK, DrawSettings, Noise, Rank
from pallas_kernels.sampling.token_cells import limit

FEW = 64  # up to this top-k, XLA ranks a few blocks instead of searching the vocabulary
_GOLDEN = np.uint32(0x9E3779B9)
_SEARCHED_ROWS = 256  # at a time, which bounds the search's scratch memory


def sample_tokens(
    key: PRNGKeyArray,
    logits: Float[ArrayLike, "batch vocab"],
    *,
    temperature: Float[ArrayLike, "#batch"] = 1.0,
    top_k: Int[ArrayLike, "#batch"] = 0,
    top_p: Float[ArrayLike, "#batch"] = 1.0,
    min_p: Float[ArrayLike, "#batch"] = 0.0,
    implementation: Implementation | None = None,
) -> Int32[Array, "batch"]:
    """Draw a token from each row's `softmax(logits / temperature)`. Temperature 0 is greedy.

    First min-p drops what is less likely than `min_p` times the likeliest token, top-k keeps
    exactly `top_k` tokens (0 and -1 keep all), and top-p keeps the fewest survivors that hold
    `top_p` of their mass. Among equal logits the lower token id ranks first.

    `key` is one key, or one a row; with one a row, a token depends on nothing outside its row.
    A row with NaN, or with nothing above -inf, gives -1. Settings in a `jax.Array` are not
    checked: a negative temperature is greedy, and a filter always keeps the likeliest token.

    >>> logits = jnp.log(jnp.array([[0.2, 0.5, 0.3], [0.1, 0.2, 0.7]]))
    >>> sample_tokens(jax.random.key(0), logits, temperature=[0, 1], top_p=0.6)
    Array([1, 2], dtype=int32)
    """
    check = checks.Arguments()
    logits = check.array("logits", logits, "batch vocab")
    check.nonempty("logits", "vocab")
    key = checks.random_keys("key", key)
    if key.shape not in ((), logits.shape[:1]):
        raise ValueError(
            f"key must be one key or have shape [batch={len(logits)}], got {list(key.shape)}"
        )
    return _sample_tokens(
        key,
        logits,
        check.setting("temperature", temperature, checks.NOT_NEGATIVE),
        check.setting("top_k", top_k, checks.TOP_K),
        check.setting("top_p", top_p, checks.TOP_P),
        check.setting("min_p", min_p, checks.MIN_P),
        choice=choose("sample_tokens", implementation, limit=limit(logits.shape[1])),
    )


@functools.partial(jax.jit, static_argnames="choice")
def _sample_tokens(
    key: jax.Array, logits: jax.Array, *settings: jax.Array, choice: Choice
) -> jax.Array:
    batch, words = len(logits), jax.random.key_data(key)
    if words.shape[-1] != 2:  # not a threefry key: hash it into one
        a = b = jnp.zeros(key.shape, jnp.uint32)
        for word in jnp.unstack(words, axis=-1):
            a, b = draw.threefry(a, b, word, word)
        words = jnp.stack([a, b], axis=-1)
    if not key.ndim:  # the multiplier keeps these apart from the keys of nearby seeds
        words = words[None, :] ^ (jnp.arange(batch, dtype=jnp.uint32) * _GOLDEN)[:, None]
    rows = DrawSettings(words, None, *settings)
    arrays = lax.stop_gradient((logits, rows))
    return run(choice, lambda *arrays: draw_tokens(*arrays)[0], kernel.sample_tokens, arrays)


def draw_tokens(
    logits: jax.Array, rows: DrawSettings, wants_cutoff: jax.Array | bool = False
) -> tuple[jax.Array, Rank]:
    """The XLA version. Also gives where a row's kept tokens end, if it `wants_cutoff`."""
    greedy, races = draw.is_greedy(rows.temperature), rows.races(logits.shape[1])
    likeliest, tried = jax.vmap(_likeliest_and_attempts)(logits, rows)
    at_random = ~greedy & (likeliest >= 0)
    rejects = at_random & ~races & (rows.top_p < 1)
    kept = lax.cond(
        rejects.any(),
        lambda: jax.vmap(filters.nucleus_holds)(logits.astype(jnp.float32), rows, tried),
        lambda: jnp.ones_like(tried, bool),
    )
    is_settled = kept.any(axis=1) & ~races
    searches = at_random & (~is_settled | (rejects & wants_cutoff))
    raced, cutoff = _race_among_kept(logits, rows, searches)
    first_kept = jnp.take_along_axis(tried, kept.argmax(axis=1, keepdims=True), axis=1)[:, 0]
    return jnp.where(at_random, jnp.where(is_settled, first_kept, raced), likeliest), cutoff


def _race_among_kept(
    logits: jax.Array, rows: DrawSettings, wanted: jax.Array
) -> tuple[jax.Array, Rank]:
    """The winner and the cutoff of each `wanted` row, in the cheapest way that serves them all."""
    batch, vocab = logits.shape
    top_k = rows.most_tokens(vocab)
    used = jnp.stack([(wanted & uses).any() for uses in (top_k < vocab, rows.top_p < 1)])

    def among_all(row: tuple[jax.Array, DrawSettings]) -> tuple[jax.Array, Rank]:
        x, ids = row[0].astype(jnp.float32), jnp.arange(vocab, dtype=jnp.int32)
        return _race(x, ids, filters.cutoff_by_bisection(x, row[1], used), row[1])

    at_a_time = batch if has_auto_axes(logits) else _SEARCHED_ROWS  # a loop would unshard them
    raced, cutoff = lax.switch(
        wanted.any().astype(jnp.int32) + (wanted & (top_k > FEW)).any().astype(jnp.int32),
        [
            lambda _: (jnp.zeros(batch, jnp.int32), _everything(batch)),
            lambda arrays: jax.vmap(_race_among_few)(*arrays),
            lambda arrays: lax.map(among_all, arrays, batch_size=at_a_time),
        ],
        (logits, rows),
    )
    return raced, select(wanted, cutoff, _everything(batch))


def _everything(batch: int) -> Rank:
    return jax.vmap(Rank.below)(jnp.full(batch, draw.LOWEST, jnp.float32))


def _race(x: jax.Array, ids: jax.Array, cutoff: Rank, row: DrawSettings) -> tuple[jax.Array, Rank]:
    scores = draw.log_weight(x, x.max(), row.temperature) + Noise.of(row)(ids)
    return draw.winner(jnp.where(cutoff.covers(x, ids), scores, -jnp.inf), ids), cutoff


def _race_among_few(logits: jax.Array, row: DrawSettings) -> tuple[jax.Array, Rank]:
    ids = filters.likeliest(logits, FEW)
    x = logits.at[ids].get(mode="fill", fill_value=-jnp.inf).astype(jnp.float32)
    last = filters.count_kept(x, row, len(logits)) - 1
    return _race(x, ids, Rank(x[last], ids[last]), row)


def _likeliest_and_attempts(logits: jax.Array, row: DrawSettings) -> tuple[jax.Array, jax.Array]:
    """One row's likeliest token, or -1 if it can draw none, and its draws before any filter."""
    blocks, lanes = filters.in_blocks(logits), jnp.arange(BLOCK, dtype=jnp.int32)
    peaks = blocks.max(axis=1).astype(jnp.float32)
    peak, weight = peaks.max(), functools.partial(draw.weight, temperature=row.temperature)
    masses = weight(blocks.astype(jnp.float32), peaks[:, None]).sum(axis=1) * weight(peaks, peak)

    def read(block: jax.Array) -> jax.Array:
        return blocks.at[block].get(mode="clip").astype(jnp.float32)

    attempt = functools.partial(
        draw.attempt,
        noise=Noise.of(row),
        lanes=lanes,
        members=jnp.arange(-(-len(masses) // BLOCK), dtype=jnp.int32),
        group_masses=jnp.pad(masses, (0, -len(masses) % BLOCK)).reshape(-1, BLOCK).sum(axis=0),
        block_masses=lambda blocks: masses.at[blocks].get(mode="fill", fill_value=0),
        token_log_weights=lambda block: draw.log_weight(read(block), peak, row.temperature),
    )
    tried = jax.vmap(attempt)(jnp.arange(draw.ATTEMPTS, dtype=jnp.int32))
    block = draw.winner(peaks, jnp.arange(len(peaks), dtype=jnp.int32))
    likeliest = block * BLOCK + draw.winner(read(block), lanes)
    return jnp.where((peak > -jnp.inf) & (masses.sum() > 0), likeliest, -1), tried
