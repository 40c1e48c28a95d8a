"""Drawing a token from a row's summary, with its logprobs. A thread block takes one row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common.launch import Ref, at_row, cond, launch, select
from pallas_kernels.common.tile import Tile
from pallas_kernels.sampling import draw
from pallas_kernels.sampling.attempts import first_kept_attempt
from pallas_kernels.sampling.candidates import Candidates
from pallas_kernels.sampling.cutoff import KeptPrefix, Scratch, Search
from pallas_kernels.sampling.draw import ATTEMPTS, NONE, DrawSettings, Noise, Rank
from pallas_kernels.sampling.edit_logits import edit_logits
from pallas_kernels.sampling.logprobs import Scores, logit_of, next_token, write_likeliest
from pallas_kernels.sampling.rows import PROCESSED, UNREPORTED, Rows
from pallas_kernels.sampling.summarise import Logits, Summary, summarise


def _race(tokens: Candidates, kept: Rank, summary: Summary, noise: Noise) -> jax.Array:
    tile = tokens.tile
    nobody = Rank(tile.full(-jnp.inf, jnp.float32), tile.full(NONE, jnp.int32))

    def run(best: Rank, x: jax.Array, ids: jax.Array) -> Rank:
        scores = jnp.where(kept.covers(x, ids), summary.log_weight(x) + noise(ids), -jnp.inf)
        return select(best.covers(scores, ids), Rank(scores, ids), best)

    scores, ids = tokens.scan(run, nobody)
    return tile.reduce(jnp.min, jnp.where(scores == tile.reduce(jnp.max, scores), ids, NONE))


def _draw(search: Search, wants_kept: jax.Array) -> tuple[jax.Array, KeptPrefix]:
    """A row's token, and its kept tokens. Those are valid only if the caller asks for them."""
    logits, summary, row = search.logits, search.summary, search.row

    def greedy() -> tuple[jax.Array, KeptPrefix]:
        best, _ = next_token(KeptPrefix.empty().rank, summary.peaks, logits, summary)
        return best.id, KeptPrefix(best, jnp.int32(1), jnp.float32(1))

    def at_random() -> tuple[jax.Array, KeptPrefix]:
        noise, races = Noise.of(row), row.races(logits.logits_gmem.shape[0])
        token = first_kept_attempt(search, noise, jnp.where(races, 0, jnp.int32(ATTEMPTS)))

        def filtered() -> tuple[jax.Array, KeptPrefix]:
            kept, tokens = search.kept()
            race = lambda: _race(tokens, kept.rank, summary, noise)  # noqa: E731
            return cond(token < 0, race, lambda: token), kept

        needs_search = (token < 0) | (wants_kept & (row.top_p < 1))
        return cond(needs_search, filtered, lambda: (token, _everything(summary)))

    # Mosaic lowers a `cond`'s false branch twice, so the shorter code goes there.
    return cond(draw.is_greedy(row.temperature) ^ True, at_random, greedy)


def _everything(summary: Summary) -> KeptPrefix:
    return KeptPrefix(Rank.below(draw.LOWEST), jnp.int32(NONE), summary.total)


def _token(
    search: Search, wanted: jax.Array, wants_kept: jax.Array
) -> tuple[jax.Array, KeptPrefix]:
    can_draw = (search.summary.peak > -jnp.inf) & (search.summary.total > 0)  # not with a NaN
    return cond(
        wanted & can_draw,
        lambda: _draw(search, wants_kept),
        lambda: (jnp.int32(-1), KeptPrefix.empty()),
    )


def _summary(lanes: Tile, summaries: Ref, kind: jax.Array | int, temperature: jax.Array) -> Summary:
    return Summary.load(lanes, summaries[0].at[kind], summaries[1].at[kind], temperature)


def _launch(body: Callable[..., None], inputs: Any, out_type: Any, interpret: bool) -> Any:
    """Run `body(index, own, out_gmem, scratch)` for each row, with the summaries last in `own`."""
    summaries = summarise(*inputs, interpret=interpret)
    batch, _, blocks = summaries[0].shape
    return launch(
        lambda index, inputs_gmem, *refs: body(index, at_row(inputs_gmem, index), *refs),
        name="sample_tokens",
        grid=(batch,),
        out_type=[out_type],
        scratch=[Scratch.for_blocks(blocks)],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )((*inputs, summaries))[0]


def sample_tokens(logits: jax.Array, rows: DrawSettings, *, interpret: bool) -> jax.Array:
    def body(index: jax.Array, own: Any, tokens_gmem: Ref, scratch: Scratch) -> None:
        logits_gmem, row, _, summaries = own
        row = row._replace(key=(row.key[0], row.key[1]))
        summary = _summary(Tile(interpret), summaries, PROCESSED, row.temperature)
        search = Search(Logits(logits_gmem), summary, row, scratch)
        tokens_gmem[index], _ = _token(search, jnp.bool_(True), jnp.bool_(False))

    tokens = jax.ShapeDtypeStruct(logits.shape[:1], jnp.int32)
    return _launch(body, (logits, rows, None), tokens, interpret)


def sample(
    logits: jax.Array, rows: Rows, *, width: int, interpret: bool
) -> tuple[jax.Array, Scores]:
    """The tokens after constraints and penalties, with logprobs and `width` alternatives."""
    lanes = Tile(interpret)

    def body(index: jax.Array, own: Any, out_gmem: Ref, scratch: Scratch) -> None:
        (logits_gmem, rows, edits, summaries), (tokens_gmem, scores_gmem) = own, out_gmem
        logits, row, kind = Logits.of(logits_gmem, rows, edits), rows.draw(), rows.reported
        search = Search(
            logits, _summary(lanes, summaries, PROCESSED, row.temperature), row, scratch
        )
        token, kept = _token(search, rows.live, kind == PROCESSED)
        tokens_gmem[index] = token

        out = Scores(None, *at_row(scores_gmem[1:], index))
        lanes.clear(out.top_token_ids, -1)
        lanes.clear(out.top_logprobs, -jnp.inf)

        def report() -> jax.Array:
            processed = kind == PROCESSED
            reported = logits.unchanged_unless(processed)
            summary = _summary(lanes, summaries, kind, jnp.where(processed, row.temperature, 1))
            among = select(processed, kept, _everything(summary))
            write_likeliest(rows.alternatives, among, reported, summary, out)
            return summary.log_weight(logit_of(token, reported, summary)) - jnp.log(among.mass)

        scores_gmem.logprobs[index] = cond(
            (token >= 0) & (kind != UNREPORTED),
            report,
            lambda: jnp.where(token >= 0, -jnp.inf, jnp.float32(0)),
        )

    column, table, typed = (len(logits),), (len(logits), max(width, 1)), jax.ShapeDtypeStruct
    types = Scores(typed(column, jnp.float32), typed(table, jnp.int32), typed(table, jnp.float32))
    inputs = logits, rows, edit_logits(logits, rows, interpret=interpret)
    tokens, (logprobs, *likeliest) = _launch(
        body, inputs, (typed(column, jnp.int32), types), interpret
    )
    return tokens, Scores(logprobs, *(part[:, :width] for part in likeliest))
