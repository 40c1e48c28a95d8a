"""Temperature, the filters and the draw."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Int32, PRNGKeyArray

from jax_infer.ops import checks
from jax_infer.ops.filters import cutoffs
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from pallas_kernels import draw
from pallas_kernels import sample_tokens as kernel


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
        check.setting("temperature", temperature, checks.TEMPERATURE),
        check.setting("top_k", top_k, checks.TOP_K),
        check.setting("top_p", top_p, checks.TOP_P),
        check.setting("min_p", min_p, checks.MIN_P),
        choice=choose("sample_tokens", implementation),
    )


@functools.partial(jax.jit, static_argnames="choice")
def _sample_tokens(*arrays: jax.Array, choice: Choice) -> jax.Array:
    return draw_tokens(*arrays, choice=choice)[0]


def draw_tokens(
    key: jax.Array, logits: jax.Array, temperature: jax.Array, *filters: jax.Array, choice: Choice
) -> tuple[jax.Array, draw.Row]:
    """`sample_tokens` of checked arrays, and what each row's draw was given."""
    logits, temperature, filters = lax.stop_gradient((logits, temperature, filters))
    if key.ndim:
        words = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(key)
    else:
        words = jax.random.bits(key, (len(logits), 2), jnp.uint32)
    rows = draw.Row(words[:, 0], words[:, 1], temperature, *cutoffs(logits, temperature, *filters))
    return run(choice, _xla, kernel.sample_tokens, (logits, rows)), rows


@jax.vmap
def _xla(logits: jax.Array, row: draw.Row) -> jax.Array:
    width = min(draw.BLOCK, len(logits))
    blocks = jnp.pad(logits, (0, -len(logits) % width), constant_values=-jnp.inf).reshape(-1, width)
    block_ids = jnp.arange(len(blocks), dtype=jnp.int32)

    def read(x: jax.Array, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids = block * width + jnp.arange(width, dtype=jnp.int32)
        return draw.filtered(x.astype(jnp.float32), ids, row), ids

    peaks, masses = jax.vmap(lambda *block: draw.summarise(read(*block)[0], row))(blocks, block_ids)
    picked = draw.pick_block(peaks, masses, block_ids, row)
    block = jnp.clip(picked, 0, len(blocks) - 1)
    x, ids = read(blocks[block], block)
    return jnp.where(picked == block, draw.pick_token(x, peaks[block], ids, row), -1)
