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

FEW = 64  # up to this top-k, XLA does not sort the vocabulary
_GOLDEN = np.uint32(0x9E3779B9)
_SORTED_ROWS = 256  # at a time, which bounds the sort's scratch memory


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


def draw_tokens(logits: jax.Array, rows: DrawSettings) -> tuple[jax.Array, Rank]:
    """The XLA version. Also gives where each row's kept tokens end, unless it is greedy."""
    batch, vocab = logits.shape
    greedy, races = draw.is_greedy(rows.temperature), rows.races(vocab)
    filtering = ~greedy & (races | (rows.top_p < 1))
    is_general = filtering & (rows.most_tokens(vocab) > FEW)
    at_a_time = batch if has_auto_axes(logits) else _SORTED_ROWS  # a loop would unshard them
    raced, cutoff = lax.switch(
        filtering.any().astype(jnp.int32) + is_general.any().astype(jnp.int32),
        [
            lambda _: (jnp.zeros(batch, jnp.int32), _everything(batch)),
            lambda arrays: jax.vmap(_race_among_few)(*arrays),
            lambda arrays: lax.map(lambda x: _race_among_all(*x), arrays, batch_size=at_a_time),
        ],
        (logits, rows),
    )
    cutoff = select(filtering, cutoff, _everything(batch))
    return jax.vmap(_token)(logits, rows, raced, cutoff), cutoff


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


def _race_among_all(logits: jax.Array, row: DrawSettings) -> tuple[jax.Array, Rank]:
    x = logits.astype(jnp.float32)
    return _race(x, jnp.arange(len(x), dtype=jnp.int32), filters.cutoff_by_sorting(x, row), row)


def _token(logits: jax.Array, row: DrawSettings, raced: jax.Array, cutoff: Rank) -> jax.Array:
    """One row's token: the likeliest, the first attempt that is kept, or the race's winner."""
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
    kept = cutoff.covers(logits[tried].astype(jnp.float32), tried) & ~row.races(len(logits))
    token = jnp.where(kept.any(), tried[kept.argmax()], raced)

    block = draw.winner(peaks, jnp.arange(len(peaks), dtype=jnp.int32))
    likeliest = block * BLOCK + draw.winner(read(block), lanes)
    token = jnp.where(draw.is_greedy(row.temperature), likeliest, token)
    return jnp.where((peak > -jnp.inf) & (masses.sum() > 0), token, -1)
