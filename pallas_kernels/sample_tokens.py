"""The draw of `draw.py` from the blocks' summaries, and its logprobs. A block takes one row."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import draw
from pallas_kernels.apply_penalties import History
from pallas_kernels.candidates import Tokens
from pallas_kernels.cutoff import Head, Scratch, Search
from pallas_kernels.draw import ATTEMPTS, NONE, Mark, Noise, Row
from pallas_kernels.edit_logits import Constraints, Edits, edit_logits
from pallas_kernels.launch import Ref, at_row, select, launch
from pallas_kernels.logprobs import Scores, logit_of, next_token, write_likeliest
from pallas_kernels.summarise import PROCESSED, UNREPORTED, Logits, Request, Summary, summarise
from pallas_kernels.tile import Tile


def _first_kept_attempt(search: Search, noise: Noise, attempts: jax.Array) -> jax.Array:
    """A token, or -1 if top-p keeps none of the attempts."""
    logits, summary, lanes = search.logits, search.summary, search.summary.tile.of(None)

    def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        number, _ = carry
        token = draw.attempt(
            number,
            noise,
            lanes.places(),
            summary.masses.sum(axis=0),
            lambda blocks: summary.masses_of(lanes, blocks),
            lambda block: summary.log_weight(logits.read(lanes, block)[0]),
        )
        is_kept = lax.cond(
            search.row.top_p < 1,
            lambda: search.in_nucleus(logit_of(token, logits, summary), token),
            lambda: jnp.bool_(True),
        )
        return number + 1, jnp.where(is_kept, token, -1)

    start = jnp.int32(0), jnp.int32(-1)
    return lax.while_loop(lambda c: (c[0] < attempts) & (c[1] < 0), attempt, start)[1]


def _race(tokens: Tokens, kept: Mark, summary: Summary, noise: Noise) -> jax.Array:
    tile = tokens.tile

    def run(best: tuple[jax.Array, ...], x: jax.Array, ids: jax.Array) -> tuple[jax.Array, ...]:
        scores = jnp.where(kept.covers(x, ids), summary.log_weight(x) + noise(ids), -jnp.inf)
        return select(Mark(*best).covers(scores, ids), (scores, ids), best)

    scores, ids = tokens.scan(run, (tile.full(-jnp.inf, jnp.float32), tile.full(NONE, jnp.int32)))
    return tile.reduce(jnp.min, jnp.where(scores == tile.reduce(jnp.max, scores), ids, NONE))


def _draw(search: Search, wants_kept: jax.Array) -> tuple[jax.Array, Head]:
    """A row's token. The kept tokens are sure to be right only if they are wanted."""
    logits, summary, row = search.logits, search.summary, search.row

    def greedy() -> tuple[jax.Array, Head]:
        best, _ = next_token(Head.empty().mark, summary.peaks, logits, summary)
        return best.id, Head(best, jnp.int32(1), jnp.float32(1))

    def at_random() -> tuple[jax.Array, Head]:
        noise, races = Noise.of(row), row.races(logits.logits_gmem.shape[0])
        token = _first_kept_attempt(search, noise, jnp.where(races, 0, jnp.int32(ATTEMPTS)))

        def filtered() -> tuple[jax.Array, Head]:
            kept, tokens = search.kept()
            race = lambda: _race(tokens, kept.mark, summary, noise)  # noqa: E731
            return lax.cond(token < 0, race, lambda: token), kept

        needs_search = (token < 0) | (wants_kept & (row.top_p < 1))
        return lax.cond(needs_search, filtered, lambda: (token, _everything(summary)))

    # Mosaic lowers the false branch twice, so that is the short one.
    return lax.cond(draw.is_greedy(row.temperature) ^ True, at_random, greedy)


def _everything(summary: Summary) -> Head:
    return Head(Mark.below(draw.LOWEST), jnp.int32(NONE), summary.total)


def _body(
    index: jax.Array, inputs_gmem: Ref, out_gmem: Ref, scratch: Scratch, *, lanes: Tile
) -> None:
    logits_gmem, row, edits, request, (peaks_gmem, masses_gmem) = at_row(inputs_gmem, index)
    row = row._replace(key=(row.key[0], row.key[1]))
    tokens_gmem, scores_gmem = out_gmem
    logits = Logits(logits_gmem, edits)

    def load_summary(kind: jax.Array | int, temperature: jax.Array) -> Summary:
        return Summary.load(lanes, peaks_gmem.at[kind], masses_gmem.at[kind], temperature)

    summary = load_summary(PROCESSED, row.temperature)
    can_draw = (summary.peak > -jnp.inf) & (summary.total > 0)  # neither holds for NaN
    processed = jnp.bool_(False) if request is None else request.reported == PROCESSED
    token, kept = lax.cond(
        can_draw if request is None else can_draw & (request.live != 0),
        lambda: _draw(Search(logits, summary, row, scratch), processed),
        lambda: (jnp.int32(-1), Head.empty()),
    )
    tokens_gmem[index] = token
    if request is None:
        return

    out = Scores(None, scores_gmem.top_token_ids.at[index], scores_gmem.top_logprobs.at[index])
    lanes.clear(out.top_token_ids, -1)
    lanes.clear(out.top_logprobs, -jnp.inf)

    def report() -> jax.Array:
        reported = logits.unedited_unless(processed)
        summary = load_summary(request.reported, jnp.where(processed, row.temperature, 1))
        among = select(processed, kept, _everything(summary))
        write_likeliest(request.alternatives, among, reported, summary, out)
        return summary.log_weight(logit_of(token, reported, summary)) - jnp.log(among.mass)

    scores_gmem.logprobs[index] = lax.cond(
        (token >= 0) & (request.reported != UNREPORTED),
        report,
        lambda: jnp.where(token >= 0, -jnp.inf, jnp.float32(0)),
    )


def _launch(
    logits: jax.Array,
    rows: Row,
    edits: Edits | None,
    request: Request | None,
    scores: Scores | None,
    interpret: bool,
) -> tuple[jax.Array, Scores]:
    summaries = summarise(logits, rows.temperature, edits, request, interpret=interpret)
    return launch(
        lambda *refs: _body(*refs, lanes=Tile(interpret)),
        name="sample_tokens",
        grid=(len(logits),),
        out_type=[(jax.ShapeDtypeStruct((len(logits),), jnp.int32), scores)],
        scratch=[Scratch.for_blocks(summaries[0].shape[-1])],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )((logits, rows, edits, request, summaries))[0]


def sample_tokens(logits: jax.Array, rows: Row, *, interpret: bool) -> jax.Array:
    return _launch(logits, rows, None, None, None, interpret)[0]


def sample(
    logits: jax.Array,
    rows: Row,
    history: History,
    constraints: Constraints,
    request: Request,
    *,
    width: int,
    interpret: bool,
) -> tuple[jax.Array, Scores]:
    """The tokens after constraints and penalties, with logprobs and `width` alternatives."""
    edits = edit_logits(logits, request.live, history, constraints, interpret=interpret)
    table = len(logits), max(width, 1)
    types = Scores(
        jax.ShapeDtypeStruct(table[:1], jnp.float32),
        jax.ShapeDtypeStruct(table, jnp.int32),
        jax.ShapeDtypeStruct(table, jnp.float32),
    )
    tokens, (logprobs, *likeliest) = _launch(logits, rows, edits, request, types, interpret)
    return tokens, Scores(logprobs, *(part[:, :width] for part in likeliest))
