"""Drawing a token from a row's summary, with its logprobs. A thread block takes one row."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import THREADS, Ref, at_row, cond, launch, overwriting, select
from pallas_kernels.common.tile import Tile
from pallas_kernels.sampling import draw
from pallas_kernels.sampling.attempts import first_kept_attempt
from pallas_kernels.sampling.candidates import Candidates
from pallas_kernels.sampling.cutoff import KeptPrefix, Scratch, Search
from pallas_kernels.sampling.draw import ATTEMPTS, NONE, DrawSettings, Noise, Rank
from pallas_kernels.sampling.edit_logits import Corrections, EditScratch, edit_logits
from pallas_kernels.sampling.logprobs import Scores, logit_of, next_token, write_likeliest
from pallas_kernels.sampling.rows import PROCESSED, RUNNING, UNREPORTED, Rows, SampleInputs
from pallas_kernels.sampling.summarise import Logits, Summary, summarise
from pallas_kernels.sampling.token_cells import TokenCells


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


def _launch(
    body: Callable[..., None], batch: int, out_type: Any, scratch: Any, interpret: bool
) -> Callable[..., Any]:
    return launch(
        body,
        name="sample_tokens",
        grid=(batch,),
        out_type=out_type,
        scratch=scratch,
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )


def sample_tokens(logits: jax.Array, rows: DrawSettings, *, interpret: bool) -> jax.Array:
    def body(index: jax.Array, inputs_gmem: Ref, tokens_gmem: Ref, scratch: Scratch) -> None:
        logits_gmem, row, summaries = at_row(inputs_gmem, index)
        row = row._replace(key=(row.key[0], row.key[1]))
        summary = _summary(Tile(interpret), summaries, PROCESSED, row.temperature)
        search = Search(Logits(logits_gmem), summary, row, scratch)
        tokens_gmem[index], _ = _token(search, jnp.bool_(True), jnp.bool_(False))

    summaries = summarise((logits, rows), interpret=interpret)
    tokens = jax.ShapeDtypeStruct(logits.shape[:1], jnp.int32)
    scratch = [Scratch.for_row(logits.shape[1], summaries[0].shape[2])]
    return _launch(body, len(logits), tokens, scratch, interpret)((logits, rows, summaries))


class Sampled(NamedTuple):
    """For each row that has logits."""

    tokens: Any
    finish_reason: Any
    finished: Any
    scores: Scores


def _sample_row(
    lanes: Tile, step: SampleInputs, logits: Logits, summaries: Ref, out: Scores, scratch: Scratch
) -> tuple[jax.Array, jax.Array]:
    """The token and its logprob. The alternatives are written to `out`."""
    rows, row, kind = step.rows, step.rows.draw(), step.rows.reported
    search = Search(logits, _summary(lanes, summaries, PROCESSED, row.temperature), row, scratch)
    token, kept = _token(search, step.is_drawing, kind == PROCESSED)
    lanes.clear(out.top_token_ids, -1)
    lanes.clear(out.top_logprobs, -jnp.inf)

    def report() -> jax.Array:
        processed = kind == PROCESSED
        reported = logits.unchanged_unless(processed)
        summary = _summary(lanes, summaries, kind, jnp.where(processed, row.temperature, 1))
        among = select(processed, kept, _everything(summary))
        write_likeliest(rows.alternatives, among, reported, summary, out)
        return summary.log_weight(logit_of(token, reported, summary)) - jnp.log(among.mass)

    return token, cond(
        (token >= 0) & (kind != UNREPORTED),
        report,
        lambda: jnp.where(token >= 0, -jnp.inf, jnp.float32(0)),
    )


def _record(lanes: Tile, step: SampleInputs, token: jax.Array, is_stop: jax.Array) -> jax.Array:
    """Write a row's token into its state. Returns its finish reason."""
    rows, is_first = step.rows, lanes.places() == 0
    changed, end = rows.after(token, is_stop, step.is_drawing), rows.seq_len
    lanes.scatter(rows.token_ids, lanes.full(end), token, where=is_first & (token >= 0))
    for name, value in changed.items():
        lanes.scatter(
            rows.integers, lanes.full(rows.index_of(name), jnp.int32), value, where=is_first
        )
    return changed["finish_reason"]


def sample(step: SampleInputs, *, width: int, interpret: bool) -> tuple[Sampled, Rows]:
    """Edit, draw, score with `width` alternatives and record. The rows are changed in place."""
    (batch, vocab), lanes, typed = step.logits.shape, Tile(interpret), jax.ShapeDtypeStruct
    summaries = summarise(step, interpret=interpret)
    column, table = typed((batch,), jnp.int32), (batch, max(width, 1))
    scores = Scores(
        typed((batch,), jnp.float32), typed(table, jnp.int32), typed(table, jnp.float32)
    )
    sampled = Sampled(column, column, typed((batch,), jnp.bool_), scores)

    def body(changed_gmem: Ref, index: jax.Array, step_gmem: SampleInputs, *refs: Any) -> None:
        out_gmem, edits_gmem, cells, scratch = refs
        own, (token_ids, integers, summaries) = at_row((step_gmem, changed_gmem), index)
        own = own._replace(
            rows=dataclasses.replace(own.rows, token_ids=token_ids, integers=integers)
        )
        stops = lanes.of(pl.cdiv(own.rows.stop_ids.shape[0], THREADS))
        stop_ids = stops.gather(own.rows.stop_ids, stops.places(), -1)
        peaks, masses = (ref.at[PROCESSED] for ref in summaries)
        corrections = Corrections(scratch.blocks_smem, peaks, masses, own.rows.temperature)
        logits = edit_logits(lanes, own, cells, at_row(edits_gmem, index), corrections)
        alternatives = Scores(None, *at_row(out_gmem.scores[1:], index))
        token, logprob = _sample_row(lanes, own, logits, summaries, alternatives, scratch)
        out_gmem.tokens[index], out_gmem.scores.logprobs[index] = token, logprob
        is_stop = stops.reduce(jnp.max, jnp.where(stop_ids == token, stop_ids, -1)) >= 0
        reason = _record(lanes, own, token, is_stop)
        out_gmem.finish_reason[index], out_gmem.finished[index] = reason, reason != RUNNING

    def overwrite(changed_gmem: Ref) -> Sampled:
        rest = dataclasses.replace(step.rows, token_ids=None, integers=None)
        scratch = TokenCells.on_chip(vocab), Scratch.for_row(vocab, summaries[0].shape[2])
        outs = sampled, EditScratch.types(step)
        kernel = _launch(functools.partial(body, changed_gmem), batch, outs, scratch, interpret)
        return kernel(step._replace(rows=rest))[0]

    changed = step.rows.token_ids, step.rows.integers, summaries
    like = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), sampled)
    (token_ids, integers, _), out = overwriting(overwrite, changed, like)
    logprobs, *likeliest = out.scores
    out = out._replace(scores=Scores(logprobs, *(part[:, :width] for part in likeliest)))
    return out, dataclasses.replace(step.rows, token_ids=token_ids, integers=integers)
