"""Finding the last token that min-p, top-k and top-p keep, exactly and without sorting.

The summary gives a floor: a logit below which no token is kept. The tokens above it are copied into
a list in shared memory. As in quickselect, each pass over the list tries a few pivots and narrows a
bracket around the cutoff. Once the bracket has at most one token for each thread, those are ranked
by comparing all pairs. If the list is too small, the first passes read the row itself.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import THREADS, Ref, cond, select
from pallas_kernels.sampling import draw
from pallas_kernels.sampling.candidates import Blocks, CandidateList, Candidates
from pallas_kernels.sampling.draw import BLOCK, LOWEST, DrawSettings, Rank
from pallas_kernels.sampling.summarise import Logits, Summary
from pallas_kernels.sampling.token_cells import spare_bytes

MOST_IN_LIST = 8192  # tokens, of 8 bytes each
PIVOTS = 3  # for each pass
BLOCK_ROWS = 32  # of a tile of blocks
LIST_ROWS = 4  # of a tile of the list
PAIR_ROWS = 16  # tokens that each thread compares its own with at a time
FLOOR_ROUNDS, GUESS_ROUNDS = 9, 12


class Scratch(NamedTuple):
    blocks_smem: Ref
    listed: CandidateList
    few: CandidateList

    @classmethod
    def for_row(cls, vocab: int, blocks: int) -> Self:
        return cls(
            plgpu.SMEM((blocks,), jnp.int32),
            CandidateList.with_room(min(MOST_IN_LIST, spare_bytes(vocab) // 8)),
            CandidateList.with_room(THREADS),
        )


class KeptPrefix(NamedTuple):
    """The likeliest tokens, down to and including `rank`, with their number and their mass."""

    rank: Rank
    size: jax.Array
    mass: jax.Array

    @classmethod
    def empty(cls) -> Self:
        return cls(Rank(jnp.float32(jnp.inf), jnp.int32(-1)), jnp.int32(0), jnp.float32(0))


class _Goal(NamedTuple):
    top_k: jax.Array
    top_p: jax.Array
    total: jax.Array  # the mass that top_p is a share of

    def needs_more(self, size: jax.Array, mass: jax.Array) -> jax.Array:
        """Whether the token after a prefix of this size and mass is kept."""
        in_nucleus = draw.in_nucleus(self.total - mass, self.total, self.top_p)
        return (size == 0) | ((size < self.top_k) & in_nucleus)


class _Bracket(NamedTuple):
    """The cutoff lies between these two prefixes. `end.size` is at first an estimate."""

    kept: KeptPrefix
    end: KeptPrefix
    low: jax.Array  # the range of logits to try pivots in
    high: jax.Array

    @property
    def size(self) -> jax.Array:
        return self.end.size - self.kept.size


class _Listing(NamedTuple):
    size: jax.Array
    whole: jax.Array  # whether the list has every candidate, or only those in the bracket


class _Ranked(NamedTuple):
    """The bracket's tokens, one for each thread, with each one's rank and the mass before it."""

    before: KeptPrefix
    places: jax.Array
    present: jax.Array
    weights: jax.Array
    ranks: jax.Array
    masses_before: jax.Array

    def cut(self, goal: _Goal, few: CandidateList) -> KeptPrefix:
        needed = self.present & goal.needs_more(self.ranks, self.masses_before)
        # One reduction finds both the last needed token's rank and its index in `few`.
        last = jnp.where(needed, self.ranks * THREADS + self.places, -1).max()
        place, size = last & (THREADS - 1), lax.div(last, jnp.int32(THREADS)) + 1
        mass = self.before.mass + jnp.where(needed, self.weights, 0).sum()
        rank = Rank(few.logits_smem[place], few.ids_smem[place])
        return select(last < 0, self.before, KeptPrefix(rank, size, mass))


def _highest_logit(
    holds: Callable[[jax.Array], jax.Array], peak: jax.Array, rounds: jax.Array
) -> jax.Array:
    """Roughly the highest logit at which `holds`, and `LOWEST` if none is found."""

    def halve(_: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # Bisect on log2(peak - logit), since logits come in any scale.
        found, log_depth, step = carry
        logit = peak - jnp.exp2(log_depth)
        is_low_enough = holds(logit)
        log_depth += jnp.where(is_low_enough, -step, step)
        return jnp.where(is_low_enough, logit, found), log_depth, step / 2

    start = jnp.float32(LOWEST), jnp.float32(0), jnp.float32(4)
    return lax.fori_loop(jnp.int32(0), rounds, halve, start)[0]


@dataclasses.dataclass(frozen=True)
class Search:
    """The search for one row's cutoff. The row must have no NaN, and some logit above -inf."""

    logits: Logits
    summary: Summary
    row: DrawSettings
    scratch: Scratch

    def kept(self) -> tuple[KeptPrefix, Candidates]:
        """The tokens that the filters keep, and candidates that include them."""
        summary, races = self.summary, self.row.races(self._vocab)
        floor = self._floor()
        blocks = self.blocks(floor.logit)
        # Above a floor the tokens mostly fit in the list, so that is tried first.
        size = jnp.where(floor.logit > LOWEST, 0, blocks.count * BLOCK)
        proven, guess = KeptPrefix(floor, size, summary.total), self._guess_floor()
        is_guessed = guess > floor.logit
        low = summary.tile.reduce(
            jnp.min, jnp.where(summary.peaks >= floor.logit, summary.peaks, summary.peak)
        )
        low -= (summary.peak - low) / PIVOTS  # so that the last pivot is the lowest of those peaks

        def cut(
            carry: tuple[jax.Array, KeptPrefix, _Listing],
        ) -> tuple[jax.Array, KeptPrefix, _Listing]:
            stage, end, listing = carry
            top_p = self.row.top_p
            goal = self._goal(jnp.where(stage == 0, 1.0, top_p), end.mass)
            bracket = _Bracket(
                KeptPrefix.empty(), end, jnp.maximum(low, end.rank.logit), summary.peak
            )

            def checked(end: KeptPrefix) -> tuple[KeptPrefix, jax.Array]:
                is_wrong = is_guessed & (stage == 0) & (end.rank.logit == guess)
                is_wrong &= end.size < goal.top_k
                return select(is_wrong, proven, end), is_wrong

            bracket, listing = self._list(blocks, goal, bracket, listing, checked)
            few = self._rank(listing, goal, bracket)
            kept = few.cut(goal, self.scratch.few)
            # If `few` starts at the likeliest token, it is enough for top-p as well.
            both = (stage == 0) & (few.before.size == 0)
            nucleus = goal._replace(top_p=top_p, total=kept.mass)
            kept = cond(both, lambda: few.cut(nucleus, self.scratch.few), lambda: kept)
            return jnp.where(both | (top_p >= 1), 2, stage + 1), kept, listing

        # Stage 0 applies min-p and top-k. Stage 1 applies top-p to the mass that they leave.
        stage, nothing = jnp.where(races, jnp.int32(0), 1), _Listing(jnp.int32(0), jnp.bool_(False))
        guessed = KeptPrefix(Rank.below(guess), jnp.int32(0), summary.total)
        start = stage, select(is_guessed, guessed, proven), nothing
        _, kept, listing = lax.while_loop(lambda carry: carry[0] < 2, cut, start)
        listed = self._listed(listing)
        return kept, listed.otherwise(listing.whole, blocks.tokens(listed.tile))

    @property
    def _vocab(self) -> int:
        return self.logits.logits_gmem.shape[0]

    @property
    def _room(self) -> int:
        """How many tokens the list holds."""
        return self.scratch.listed.ids_smem.shape[0]

    def _goal(self, top_p: jax.Array, total: jax.Array) -> _Goal:
        return _Goal(self.row.most_tokens(self._vocab), top_p, total)

    def blocks(self, logit: jax.Array) -> Blocks:
        """Those whose peak is at least `logit`."""
        chosen = self.summary.peaks >= logit
        return Blocks.of(self.summary.tile, chosen, self.logits, self.scratch.blocks_smem)

    def _listed(self, listing: _Listing) -> Candidates:
        return self.scratch.listed.tokens(self.summary.tile.of(LIST_ROWS), listing.size)

    def _floor(self) -> Rank:
        """A rank after which no token is kept: the tightest that the summary alone proves."""
        summary, row = self.summary, self.row
        races, ones = row.races(self._vocab), summary.tile.full(1, jnp.int32)

        def has_k_blocks(logit: jax.Array) -> jax.Array:
            return summary.sum(ones, summary.peaks >= logit) >= row.most_tokens(self._vocab)

        def leaves_little_mass(logit: jax.Array) -> jax.Array:
            below = jnp.minimum(summary.masses, BLOCK * summary.weight(logit))
            return summary.tile.reduce(jnp.sum, below) <= (1 - row.top_p) * summary.total

        def holds(logit: jax.Array) -> jax.Array:
            return cond(races, has_k_blocks, leaves_little_mass, logit)

        rounds = jnp.where(self._has_large_k, 0, jnp.int32(FLOOR_ROUNDS))
        floor = _highest_logit(holds, summary.peak, rounds)
        of_min_p = row.floor(summary.peak)
        return select(floor > of_min_p.logit, Rank.below(floor), of_min_p)

    @property
    def _has_large_k(self) -> jax.Array:
        """Whether top-k is above the number of blocks, so that their peaks prove no floor."""
        k = self.row.most_tokens(self._vocab)
        return self.row.races(self._vocab) & (k > self.summary.peaks_gmem.shape[0])

    def _guess_floor(self) -> jax.Array:
        """For a large top-k: a logit that a few more tokens seem to reach, by a sample of them."""
        tile, k = self.summary.tile.of(BLOCK_ROWS, wide=True), self.row.most_tokens(self._vocab)

        def from_a_sample() -> jax.Array:
            stride = max(self._vocab // tile.size, 1)
            x, _ = self.logits.read(tile, tile.row() * stride)
            aim, ones = jnp.minimum(3 * k, k + self._room) >> 1, tile.full(1, jnp.int32)

            def holds(logit: jax.Array) -> jax.Array:
                count = tile.reduce(jnp.sum, jnp.where(x >= logit, ones, 0))
                return count * (self._vocab // BLOCK) >= aim * BLOCK_ROWS

            return _highest_logit(holds, self.summary.peak, jnp.int32(GUESS_ROUNDS))

        fits = k < min(self._room, self._vocab)
        return cond(self._has_large_k & fits, from_a_sample, lambda: jnp.float32(LOWEST))

    def _list(
        self,
        blocks: Blocks,
        goal: _Goal,
        bracket: _Bracket,
        listing: _Listing,
        checked: Callable[[KeptPrefix], tuple[KeptPrefix, jax.Array]],
    ) -> tuple[_Bracket, _Listing]:
        """Narrow the bracket until it fits in the list, and fill that, unless it is whole.

        `checked` gets the bracket's end once it is counted, and may replace it for another try.
        """
        tokens = blocks.tokens(self.summary.tile.of(BLOCK_ROWS, wide=True))

        def too_wide(bracket: _Bracket) -> jax.Array:
            # Narrow further than needed, in the hope that all tokens up to `end` then fit.
            return (bracket.end.size > self._room) & (bracket.size > self._room // 4)

        def attempt(carry: tuple[_Bracket, _Listing]) -> tuple[_Bracket, _Listing]:
            bracket = lax.while_loop(too_wide, lambda b: self._narrow(tokens, goal, b), carry[0])
            whole = bracket.end.size <= self._room
            skipped = select(whole, KeptPrefix.empty(), bracket.kept)
            size = self.scratch.listed.fill(tokens, skipped.rank, bracket.end.rank)
            end, again = checked(bracket.end._replace(size=skipped.size + size))
            return bracket._replace(end=end), _Listing(
                jnp.where(again, self._room + 1, size), whole
            )

        start = (
            bracket,
            listing._replace(size=jnp.where(listing.whole, listing.size, self._room + 1)),
        )
        return lax.while_loop(lambda carry: carry[1].size > self._room, attempt, start)

    def _rank(self, listing: _Listing, goal: _Goal, bracket: _Bracket) -> _Ranked:
        """Narrow the bracket to at most one token for each thread, and rank those tokens."""
        tokens, few, weight = self._listed(listing), self.scratch.few, self.summary.weight
        lanes, pairs = tokens.tile.of(None), tokens.tile.of(PAIR_ROWS)
        kept, end, _, _ = lax.while_loop(
            lambda b: b.size > THREADS, lambda b: self._narrow(tokens, goal, b), bracket
        )
        size = few.fill(tokens, kept.rank, end.rank)
        x, ids = few.at(lanes, lanes.places(), size)
        own = Rank(pairs.unfold(x), pairs.unfold(ids - 1))

        def compare(before: Any, x: jax.Array, ids: jax.Array) -> Any:
            ahead = own.covers(x, ids)
            parts = pairs.full(1, jnp.int32), weight(x)
            return tuple(
                total + jnp.where(ahead, part, 0).sum(axis=0)
                for total, part in zip(before, parts, strict=True)
            )

        start = lanes.full(kept.size), lanes.full(0, jnp.float32)
        rank, mass = few.in_every_column(pairs, size).scan(compare, start)
        return _Ranked(kept, lanes.places(), x > -jnp.inf, weight(x), rank, kept.mass + mass)

    def _narrow(self, tokens: Candidates, goal: _Goal, bracket: _Bracket) -> _Bracket:
        """One pass: sum the size and mass before each pivot, and bracket the cutoff by two."""
        tile, (kept, end, _, _) = tokens.tile, bracket
        pivot_ranks = [*self._pivots(bracket), end.rank]

        def tally(carry: Any, x: jax.Array, ids: jax.Array) -> Any:
            totals, low, high = carry
            inside = kept.rank.precedes(x, ids) & end.rank.covers(x, ids)
            parts = tile.full(1, jnp.int32), self.summary.weight(x)
            covered = [inside & rank.covers(x, ids) for rank in pivot_ranks[:-1]] + [inside]
            sums = [[tile.fold(jnp.sum, jnp.where(c, part, 0)) for part in parts] for c in covered]
            return (
                jax.tree.map(jnp.add, totals, sums),
                jnp.minimum(low, tile.fold(jnp.min, jnp.where(inside, x, jnp.inf))),
                jnp.maximum(high, tile.fold(jnp.max, jnp.where(inside, x, -jnp.inf))),
            )

        def start(value: jax.Array) -> jax.Array:
            return tile.fold(jnp.max, tile.full(value))

        zeros = [[start(jnp.int32(0)), start(jnp.float32(0))] for _ in pivot_ranks]
        extremes = start(jnp.float32(jnp.inf)), start(jnp.float32(-jnp.inf))
        totals, low, high = tokens.scan(tally, (zeros, *extremes))
        prefixes = [
            KeptPrefix(rank, kept.size + size.sum(), kept.mass + mass.sum())
            for rank, (size, mass) in zip(pivot_ranks, totals, strict=True)
        ]
        end = prefixes[-1]
        for prefix, mirrored in zip(prefixes, reversed(prefixes), strict=True):
            kept = select(goal.needs_more(prefix.size, prefix.mass), prefix, kept)
            end = select(goal.needs_more(mirrored.size, mirrored.mass), end, mirrored)
        low, high = jnp.maximum(low.min(), end.rank.logit), jnp.minimum(high.max(), kept.rank.logit)
        return _Bracket(kept, end, low, high)

    def _pivots(self, bracket: _Bracket) -> list[Rank]:
        """Evenly spaced ranks within the bracket: by logit, or by id if all logits are equal."""
        kept, end, low, high = bracket
        first = jnp.where(kept.rank.logit == high, jnp.minimum(kept.rank.id, self._vocab), -1)
        last = jnp.minimum(jnp.where(end.rank.logit == high, end.rank.id, draw.NONE), self._vocab)
        pivots = []
        for i in range(1, PIVOTS + 1):
            share = i / (PIVOTS + 1)
            logit = high * (1 - share) + low * share
            by_logit = Rank.below(jnp.where((low < logit) & (logit < high), logit, high))
            by_id = Rank(high, first + lax.div((last - first) * i, jnp.int32(PIVOTS + 1)))
            pivots.append(select(low < high, by_logit, by_id))
        return pivots
