"""Gradient-boosted trees, with the number of rounds chosen on held-out training rows."""

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.core.learner import Answers, Learner, Query, Task
from jaxdr.core.tracing import compiled, record, static
from jaxdr.learners import trees
from jaxdr.learners.binning import SAMPLE_ROWS, Bins, encode
from jaxdr.learners.links import as_outputs, as_predictions, mean_of
from jaxdr.learners.scaling import safe_divide

LONG_ROWS = 20_000  # from here on, a tenth of the rows is enough to validate on, and is not missed
MOST_BLOCKS = 8  # each round searches one block of rows for its splits
# Large steps, while the signal is strong, leave ridges that later trees can hardly smooth.
WARM_ROUNDS = 50
COLD_ROUNDS = 10  # the learning rate starts as if this many of them had passed
PATIENCE = 20
BLIND_ROUNDS = 40  # for a fit that has no rows to validate on
LEAST_PROGRESS = 2e-4  # in log likelihood per unit of the validation rows' curvature
SLACK = 5e-3  # likewise, how far from its best the last round kept may be
MOST_SLACK = 2.0  # the same in total, a difference in log likelihood that could well be chance


@record
class Ensemble:
    """Fitted models. A score is `start + scale * (the sum of the first rounds' leaf values)`."""

    edges: Array  # see `Bins`
    start: Array  # [outputs, fits, 1]
    scale: Array
    splits: trees.Splits  # [max_rounds, depth, fits]
    values: Array  # [max_rounds, outputs, fits, leaves]
    rounds: Array  # [fits]
    classes: int = static()


@record
class Sample:
    """A batch's training rows, in single precision.

    Splits and stopping rest on a model that never sees the validation rows. On short data a
    twin runs beside it, with the same splits but leaf values from all rows, and is the one kept.
    """

    bins: Bins
    y: Array  # [outputs, fits, n]
    weights: Array  # [fits, n]
    held: Array  # [fits, n] the validation rows
    sees_held: Array  # [twins, 1, 1, 1]
    classes: int = static()

    @property
    def blocks(self) -> int:
        """Into how many blocks the rows are cut."""
        return min(-(-self.y.shape[-1] // SAMPLE_ROWS), MOST_BLOCKS)

    def slopes(self, scores: Array) -> Array:
        """`[2, twins, outputs, fits, n]`, the log likelihood's gradient and negated curvature."""
        classes = self.classes
        mean = mean_of(scores.swapaxes(1, 2), classes).swapaxes(1, 2)
        # Scores of several classes move against each other, which the diagonal alone understates.
        coupling = classes / (classes - 1) if classes > 2 else 1
        variance = coupling * mean * (1 - mean) if classes else jnp.ones_like(mean)
        return self.weights * jnp.stack([self.y - mean, variance])

    def block(self, turn: Array, slopes: Array) -> tuple[Bins, Array]:
        """The rows that round `turn` searches, and their slopes, zero in validation rows."""
        size = -(-self.y.shape[-1] // self.blocks)
        codes, slopes, held = (
            lax.dynamic_slice_in_dim(values, turn % self.blocks * size, size, values.ndim - 1)
            for values in (self.bins.codes, slopes[:, 0], self.held)
        )
        return replace(self.bins, codes=codes), jnp.where(held, 0, slopes)


class Stopping(NamedTuple):
    """Each fit's record on its validation rows."""

    loss: Array  # less the loss before the first round
    best: Array
    deadline: Array  # the round at which the fit stops, unless it improves first
    rounds: Array  # how many to keep

    def after(self, turn: Array, values: Array, sums: Array, noise: Array) -> Stopping:
        """The record once round `turn` has added `values` to leaves with these sums of slopes.

        Of rounds that validate about equally well the last is kept: small groups of rows, which
        hardly move the loss, are the slowest to reach their own level.
        """
        gradient, curvature = sums
        loss = self.loss + (values * (values * curvature / 2 - gradient)).sum((0, 2))
        size, running = curvature.sum((0, 2)), turn < self.deadline
        improved = running & (loss < self.best - noise * LEAST_PROGRESS * size)
        kept = running & (loss <= self.best + noise * jnp.minimum(SLACK * size, MOST_SLACK))
        return Stopping(
            loss,
            jnp.where(improved, loss, self.best),
            jnp.where(improved, turn + 1 + PATIENCE, self.deadline),
            jnp.where(kept, turn + 1, self.rounds),
        )


class Progress(NamedTuple):
    """Where a batch stands before round `turn`."""

    turn: Array
    scores: Array  # [twins, outputs, fits, n]
    stopping: Stopping
    grown: tuple[trees.Splits, Array]  # every round's splits and leaf values
    # The last tree's most telling split. An effect too faint to show in one block of rows is
    # followed up through it until all the rows say that it is fitted.
    strongest: trees.Splits | None


@dataclass(frozen=True)
class Boosting(Learner):
    """Gradient-boosted trees on binned covariates, for regression or any number of classes.

    The trees are oblivious: all nodes on a level share one split. Columns are cut into at most
    256 quantile bins. Each round tries a few cuts per column, different ones every time, and
    moves the winner to any bin that is clearly better. Leaf values are Newton steps, with each
    level shrunk towards the one above by how little it gains. Above 4,096 rows each round chooses
    its splits on a part of them, in rotation.

    A quarter of the training rows (a tenth from 20,000 rows) decides the number of rounds:
    training stops after 20 without progress. Below 20,000 rows they also count in the final leaf
    values. Training is in float32 and cannot be differentiated, and predictions are constant
    beyond the range of the data.

    Args:
        depth: levels in a tree, 1 to 8. By default 3, or 4 from 1,000 rows and 5 from 20,000.
        learning_rate: the share of each Newton step that is taken. The first round takes a fifth
            of this, rising evenly to all of it after 40 rounds.
        max_rounds: the most trees that a fit may have.
        penalty: precision of a normal prior on a leaf's step; for regression, it is in rows.
    """

    depth: int | None = None
    learning_rate: float = 0.35
    max_rounds: int = 400
    penalty: float = 3.0
    traced = ("learning_rate", "penalty")
    differentiable = False
    symmetric = True

    def __post_init__(self) -> None:
        if not (self.depth is None or (isinstance(self.depth, Integral) and 1 <= self.depth <= 8)):
            raise ValueError(f"depth must be None or a whole number from 1 to 8, not {self.depth}.")
        if not (isinstance(self.max_rounds, Integral) and self.max_rounds >= 1):
            raise ValueError(f"max_rounds must be a positive whole number, not {self.max_rounds}.")
        if isinstance(self.learning_rate, Real) and not 0 < self.learning_rate <= 1:
            raise ValueError(f"learning_rate must lie in (0, 1], not {self.learning_rate}.")
        if isinstance(self.penalty, Real) and not 0 < self.penalty < float("inf"):
            raise ValueError(f"penalty must be positive and finite, not {self.penalty}.")

    def batch_size(self, rows: int, columns: int) -> int:
        return min(25, 12_000 // rows)

    def prepare(self, x: Array, y: Array, weight: Array, classes: int) -> tuple[Bins, Array | None]:
        if len(x) <= SAMPLE_ROWS:
            return Bins.of(x, weight), None
        # Blocks of rows must resemble each other, however the data were sorted.
        order = jax.random.permutation(jax.random.key(0), jnp.arange(len(x), dtype=jnp.int32))
        return Bins.of(x[order], weight[order]), order

    def share(self, x: Array, y: Array, weight: Array, classes: int) -> tuple[Bins, Array | None]:
        # The bins ignore the target, so one compilation serves every kind.
        return super().share(x, weight, weight, 0)

    def answer(self, task: Task, queries: tuple[Query, ...]) -> Answers:
        long = len(task.x) >= LONG_ROWS
        return self._answer_long(task, queries) if long else super().answer(task, queries)

    # XLA's YNNPACK kernels hold every round's scratch until the loop ends: gigabytes, on long data.
    @compiled(xla_cpu_experimental_ynn_fusion_type="")
    def _answer_long(self, task: Task, queries: tuple[Query, ...]) -> Answers:
        return super().answer(task, queries)

    def fit(self, task: Task) -> Ensemble:
        bins, order = task.shared
        classes, long = task.classes, len(task.x) >= LONG_ROWS
        y, weights, held = task.y, task.weights, _validation_rows(task, 10 if long else 4)
        if order is not None:
            y, weights, held = y[..., order], weights[:, order], held[:, order]
        y = as_outputs(jnp.where(weights > 0, y, 0), classes).swapaxes(0, 1)
        sees_held = jnp.array([False] if long else [False, True]).reshape(-1, 1, 1, 1)
        first = _constant_score(y, jnp.where(sees_held | ~held, weights, 0), classes)
        start, scale = first[-1], jnp.ones_like(first[-1])
        if not classes:
            scale = jnp.sqrt(_constant_score((y - start) ** 2, weights, 0))
            y, first = safe_divide(y - start, scale), safe_divide(first - start, scale)
        y, weights, first = (values.astype(jnp.float32) for values in (y, weights, first))
        end = self._boost(Sample(bins, y, weights, held, sees_held, classes), first)
        return Ensemble(bins.edges, start, scale, *end.grown, end.stopping.rounds, classes)

    def _boost(self, sample: Sample, first: Array) -> Progress:
        """Add trees to the `first` scores until every fit has stopped."""
        outputs, fits, n = sample.y.shape
        depth = self.depth or (3 if n < 1000 else 4 if n < LONG_ROWS else 5)
        shape = (self.max_rounds, depth, fits)
        splits = trees.Splits(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.uint8))
        values = jnp.zeros((self.max_rounds, outputs, fits, 2**depth), first.dtype)
        zero = jnp.zeros(fits, first.dtype)
        deadline = jnp.where(sample.held.any(1), PATIENCE, BLIND_ROUNDS).astype(jnp.int32)
        start = Progress(
            jnp.int32(0),
            jnp.broadcast_to(first, (len(first), outputs, fits, n)),
            Stopping(zero, zero, deadline, jnp.zeros_like(deadline)),
            (splits, values),
            jax.tree.map(lambda part: part[0, 0], splits) if sample.blocks > 2 else None,
        )
        return lax.while_loop(
            lambda now: now.turn < jnp.minimum(self.max_rounds, now.stopping.deadline.max()),
            lambda now: self._add_tree(sample, depth, now),
            start,
        )

    def _add_tree(self, sample: Sample, depth: int, now: Progress) -> Progress:
        turn, leaves = now.turn, 2**depth
        rate, penalty = (jnp.asarray(v, jnp.float32) for v in (self.learning_rate, self.penalty))
        slopes = sample.slopes(now.scores)
        block, searched = sample.block(turn, slopes)
        noise = safe_divide((searched[0] ** 2).sum((0, 2)), searched[1].sum((0, 2)))
        splits = trees.choose_splits(block, turn, searched, depth, penalty, noise, now.strongest)

        leaf = splits.leaves(sample.bins.codes)
        sums = trees.sum_by(slopes, jnp.where(sample.held, leaf + leaves, leaf), 2 * leaves)
        trained, held = jnp.split(sums, 2, axis=-1)
        values, excess = trees.leaf_values(trained + sample.sees_held * held, penalty, noise)
        values *= rate * jnp.minimum(1, (turn + COLD_ROUNDS).astype(rate.dtype) / WARM_ROUNDS)
        if sample.classes:
            # Where a class is rare the curvature is slight, and Newton's step overshoots.
            values = jnp.clip(values, -1, 1)

        telling = lax.argmax(excess[0], 1, jnp.int32), np.arange(len(leaf))
        return Progress(
            turn + 1,
            now.scores + trees.look_up(values, leaf),
            now.stopping.after(turn, values[0], held[:, 0], noise),
            jax.tree.map(
                lambda old, new: lax.dynamic_update_index_in_dim(old, new, turn, 0),
                now.grown,
                (splits, values[-1]),
            ),
            now.strongest and jax.tree.map(lambda part: part[telling], splits),
        )

    def predict(self, state: Ensemble, x: Array) -> Array:
        codes = encode(state.edges, x)

        def add_tree(turn: Array, total: Array) -> Array:
            leaf = trees.Splits(*(part[turn] for part in state.splits)).leaves(codes)
            values = jnp.where(turn < state.rounds[:, None], state.values[turn], 0)
            return total + trees.look_up(values, leaf)

        zero = jnp.zeros((*state.start.shape[:2], len(x)), state.values.dtype)
        scores = state.start + state.scale * lax.fori_loop(0, state.rounds.max(), add_tree, zero)
        return as_predictions(scores.swapaxes(0, 1), state.classes)


def _validation_rows(task: Task, parts: int) -> Array:
    """`[fits, n]`, one of `parts` parts of the training rows; none if it would leave no others."""
    trains = task.weights > 0
    # The fits of a repeat take turns, so that an average of them has split on every row. Few
    # clusters fill only the first parts.
    part = np.arange(len(trains), dtype=np.int32)[:, None] % len(task.trains) % 4
    held = trains & (task.inner % parts == part)
    return held & (trains & ~held).any(1, keepdims=True)


def _constant_score(y: Array, weights: Array, classes: int) -> Array:
    """The best score without covariates, with a last axis of length one."""

    def total(values: Array) -> Array:
        return (weights * values).sum(-1, keepdims=True)

    if not classes:
        return safe_divide(total(y), weights.sum(-1, keepdims=True))
    # A tenth of a row in every class keeps the score of an absent one finite.
    return jnp.log((total(y) + 0.1) / (total(1 - y) + 0.1 if classes == 2 else 1))
