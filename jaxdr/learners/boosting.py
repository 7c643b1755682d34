"""Gradient-boosted oblivious trees."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.core.learner import Learner, Task
from jaxdr.core.tracing import record, static
from jaxdr.learners import trees
from jaxdr.learners.binning import Bins, encode
from jaxdr.learners.links import as_outputs, as_predictions, mean_of
from jaxdr.learners.scaling import safe_divide
from jaxdr.learners.trees import K


@record
class Ensemble:
    edges: Array
    start: Array
    scale: Array
    columns: Array
    cuts: Array
    values: Array
    rounds: Array
    classes: int = static()


@dataclass(frozen=True)
class Boosting(Learner):
    """Gradient-boosted trees."""

    depth: int | None = None
    learning_rate: float = 0.2
    max_rounds: int = 400
    penalty: float = 5.0
    traced = ("learning_rate", "penalty")
    differentiable = False

    def batch_size(self, rows: int, columns: int) -> int:
        return min(25, 20_000 // rows)

    def prepare(self, x, y, weight, classes):
        n, p = x.shape
        order = jax.random.permutation(jax.random.key(0), n) if n > 4096 else slice(None)
        bins = Bins.of(
            x[order], weight[order], K["cand"] or int(np.clip(16 * (p // 5 + 1), 32, 256)) - 1
        )
        return bins, (order if n > 4096 else None)

    def fit(self, task: Task) -> Ensemble:
        bins, order = task.shared
        classes, f32 = task.classes, jnp.float32
        weights, y, inner = task.weights, task.y, task.inner
        if order is not None:
            weights, y, inner = weights[:, order], y[..., order], inner[:, order]
        fits, n = weights.shape
        depth = self.depth or (3 if n < 1000 else 4 if n < 10000 else 5)
        leaves, tracks = 2**depth, K["tracks"]
        y = as_outputs(jnp.where(weights > 0, y, 0), classes)
        outputs = y.shape[1]
        mass = weights.sum(1)[:, None]
        mean = safe_divide((weights[:, None] * y).sum(2), mass)
        if classes:
            mean = (mean * mass + 0.1) / (mass + 0.1 * classes)
            start = jnp.log(mean if classes > 2 else mean / (1 - mean))
            scale = jnp.ones_like(start)
            first = start
        else:
            start, first = mean, jnp.zeros_like(mean)
            y = y - mean[..., None]
            scale = jnp.sqrt(safe_divide((weights[:, None] * y**2).sum(2), mass))
            y = safe_divide(y, scale[..., None])
        y, weights = y.astype(f32), weights.astype(f32)
        held = inner % K["parts"] == 0
        validates = ((weights * held).sum(1) > 0) & ((weights * ~held).sum(1) > 0)
        held &= validates[:, None]
        rate, penalty = jnp.asarray(self.learning_rate, f32), jnp.asarray(self.penalty, f32)
        blocks = -(-n // K["block"])
        size = -(-n // blocks)

        def step(c):
            t, scores, loss, best, rounds, model = c
            mu = mean_of(scores, classes)
            w = weights[:, None, None]
            h = (
                w * mu * (1 - mu) * (1.5 if classes > 2 else 1)
                if classes
                else jnp.broadcast_to(w, mu.shape)
            )
            slopes = jnp.stack([w * (y[:, None] - mu), h], 2)
            cut = lambda a: lax.dynamic_slice_in_dim(a, t % blocks * size, size, a.ndim - 1)
            part = jnp.where(cut(held)[:, None, None], 0, cut(slopes)[:, 0])
            s = t % len(bins.columns)
            columns, cuts = trees.choose_splits(
                cut(bins.codes),
                bins.columns[s],
                bins.cuts[s],
                part,
                depth,
                penalty,
                bins.edges.shape[1] + 1,
            )
            leaf = trees.leaf_of(bins.codes, columns, cuts)
            sums = trees.sum_by(slopes, leaf + leaves * held.astype(jnp.int32), 2 * leaves)
            train, val = sums[..., :leaves], sums[..., leaves:]
            noise = (part[:, 0] ** 2).sum((1, 2)) / (part[:, 1].sum((1, 2)) + 1e-10)
            values = rate * trees.leaf_values(
                train + val * np.arange(tracks, dtype=np.float32)[:, None, None, None],
                penalty,
                noise,
            )
            if classes:
                values = jnp.clip(values, -1, 1)
            v = values[:, 0]
            loss += (v * (v * val[:, 0, 1] / 2 - val[:, 0, 0])).sum((1, 2))
            better = jnp.where(validates, loss < best, t * rate < 4) & (t < rounds + K["patience"])
            model = jax.tree.map(
                lambda a, b: lax.dynamic_update_index_in_dim(a, b, t, 0),
                model,
                (columns, cuts, values[:, -1]),
            )
            return (
                t + 1,
                scores + trees.pick(values, leaf),
                loss,
                jnp.where(better, loss, best),
                jnp.where(better, t + 1, rounds),
                model,
            )

        R = self.max_rounds
        model = (
            jnp.zeros((R, fits, depth), jnp.int32),
            jnp.zeros((R, fits, depth), jnp.uint8),
            jnp.zeros((R, fits, outputs, leaves), f32),
        )
        zero = jnp.zeros(fits, f32)
        scores = jnp.broadcast_to(first.astype(f32)[:, None, :, None], (fits, tracks, outputs, n))
        c = (jnp.int32(0), scores, zero, zero, jnp.zeros(fits, jnp.int32), model)
        *_, rounds, model = lax.while_loop(
            lambda c: c[0] < jnp.minimum(R, c[4].max() + K["patience"]), step, c
        )
        return Ensemble(bins.edges, start, scale, *model, rounds, classes)

    def predict(self, state: Ensemble, x: Array) -> Array:
        codes = encode(state.edges, x)

        def add(t, total):
            leaf = trees.leaf_of(codes, state.columns[t], state.cuts[t])
            return total + trees.pick(
                jnp.where((t < state.rounds)[:, None, None], state.values[t], 0), leaf
            )

        total = lax.fori_loop(
            0, state.rounds.max(), add, jnp.zeros((*state.start.shape, len(x)), jnp.float32)
        )
        return as_predictions(
            state.start[..., None] + state.scale[..., None] * total, state.classes
        )
