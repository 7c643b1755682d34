"""What the neural learners share: a perceptron beside a linear path that starts at `GLM`'s fit.

A learner says how to train one fit, and `train_all` does so for the whole batch.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxdr.core.learner import Task
from jaxdr.core.tracing import record, static
from jaxdr.learners.glm import GLM, Linear
from jaxdr.learners.links import as_outputs, mean_of, row_loss
from jaxdr.learners.scaling import safe_divide, standardiser

Activation = Callable[[Array], Array]

GAIN = 2.0  # spread of a new unit's input: wide enough to reach its activation's bend
GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio
PREDICTION_ROWS = 512  # rows whose hidden units should stay in the CPU's cache


class Network(NamedTuple):
    """The parameters of one network. The first column of `linear` and of each layer is a bias."""

    linear: Array  # [outputs, 1 + p]
    layers: tuple[Array, ...]  # [width, 1 + previous width] each
    head: Array  # [outputs, last width], which is zero without hidden layers

    @staticmethod
    def start(key: Array, linear: Array, hidden: tuple[int, ...]) -> Network:
        """Random hidden layers under a zero head, so that the network equals its linear path."""
        outputs, inputs = linear.shape
        shapes = [(width, 1 + before) for before, width in pairwise((inputs - 1, *hidden))]
        layers = tuple(
            jax.random.normal(jax.random.fold_in(key, depth), shape, linear.dtype)
            * (GAIN / shape[1] ** 0.5)
            for depth, shape in enumerate(shapes)
        )
        return Network(linear, layers, jnp.zeros((outputs, *(hidden[-1:] or (0,))), linear.dtype))

    def scores(self, inputs: Array, activation: Activation) -> Array:
        """`[outputs, m]` scores of `[m, 1 + p]` inputs."""
        scores = self.linear @ inputs.T
        if not self.layers:
            return scores
        units = activation(inputs @ self.layers[0].T)
        for layer in self.layers[1:]:
            units = activation(units @ layer[:, 1:].T + layer[:, 0])
        return scores + self.head @ units.T


@record
class Sample:
    """Rows in the units that networks train in: standardised, and float32."""

    inputs: Array  # [n, 1 + p], ones first
    outputs: Array  # [outputs, n]
    weight: Array  # [n]
    classes: int = static()

    def take(self, rows: Array) -> Sample:
        """Some of the rows."""
        inputs, outputs, weight = (
            jnp.take(values, rows, axis, mode="clip")
            for values, axis in ((self.inputs, 0), (self.outputs, 1), (self.weight, 0))
        )
        return Sample(inputs, outputs, weight, self.classes)

    def row_losses(self, network: Network, activation: Activation) -> Array:
        """`[n]` unweighted losses."""
        return row_loss(network.scores(self.inputs, activation), self.outputs, self.classes)

    def loss(self, network: Network, activation: Activation) -> Array:
        """The weighted sum of the rows' losses."""
        return (self.weight * self.row_losses(network, activation)).sum()


@record
class Pool:
    """The rows that minibatches come from, so that none is spent on a row of zero weight."""

    sample: Sample
    rows: Array  # [n], of which the first `count` are in the pool
    count: Array
    mass: Array  # total weight

    @staticmethod
    def of(sample: Sample, chosen: Array | bool = True) -> Pool:
        """The chosen rows that have weight."""
        member = chosen & (sample.weight > 0)
        place = jnp.cumsum(member, dtype=jnp.int32)
        row = jnp.arange(len(member), dtype=jnp.int32)
        rows = jnp.zeros_like(row).at[jnp.where(member, place - 1, len(row))].set(row, mode="drop")
        return Pool(sample, rows, place[-1], (member * sample.weight).sum())

    def minibatch(self, step: Array, size: int) -> Sample:
        """Rows whose `loss` estimates the pool's mean loss.

        Strides of the golden ratio visit the rows as evenly as shuffled epochs would, however
        the data is sorted, and need no shuffle.
        """
        turn = (step.astype(jnp.uint32) * size + jnp.arange(size, dtype=jnp.uint32)) * GOLDEN
        count = self.count.astype(jnp.float32)
        place = (turn.astype(jnp.float32) * (count * 2.0**-32)).astype(jnp.int32)
        batch = self.sample.take(self.rows.take(jnp.minimum(place, self.count - 1), mode="clip"))
        return replace(batch, weight=batch.weight * safe_divide(count, self.mass * size))

    def at_most(self, size: int) -> Sample:
        """The whole pool, or evenly spaced rows if it is larger, with weights that sum to one."""
        place = (jnp.arange(size) * jnp.maximum(self.count / size, 1)).astype(jnp.int32)
        part = self.sample.take(self.rows.take(place, mode="clip"))
        weight = part.weight * (place < self.count)
        return replace(part, weight=safe_divide(weight, weight.sum()))


class Fit(NamedTuple):
    """What one network is trained from."""

    key: Array
    sample: Sample
    inner: Array  # [n] see `Task.inner`
    linear: Array  # [outputs, 1 + p] the linear model's coefficients
    spread: Array  # the target's standard deviation in the sample's units; one for classes


@record
class Networks:
    """Trained networks, with the units that they were trained in."""

    parameters: Network  # with leading axes of fits and of each fit's networks
    converged: Array  # [fits]
    centre: Array  # [p]
    scale: Array  # [p]
    origin: Array  # [fits] of the target; zero for classes
    unit: Array  # [fits] of the target; one for classes
    classes: int = static()

    def predict(self, x: Array, activation: Activation, keep: Callable[[Array], Array]) -> Array:
        """Predictions for every fit; `keep` may reduce their last axis, which is of networks."""
        inputs = _inputs(x, self.centre, self.scale)

        def of_fit(fit: tuple[Network, Array, Array]) -> Array:
            networks, origin, unit = fit

            def of_row(row: Array) -> Array:
                scores = jax.vmap(lambda one: one.scores(row[None], activation)[:, 0], out_axes=1)
                means = keep(mean_of(scores(networks), self.classes))
                return origin + unit * (means if self.classes > 2 else means[0])

            return lax.map(of_row, inputs, batch_size=PREDICTION_ROWS)

        return _each(of_fit, (self.parameters, self.origin, self.unit))


def _inputs(x: Array, centre: Array, scale: Array) -> Array:
    return jnp.pad(((x - centre) * scale).astype(jnp.float32), ((0, 0), (1, 0)), constant_values=1)


def _each(function: Callable[[Any], Any], items: Any) -> Any:
    """Map over a leading axis: side by side on an accelerator, but in turn on a CPU.

    There one network stays in cache, and no fit waits for the slowest to stop.
    """
    once = jax.jit(function)
    return lax.platform_dependent(items, cpu=lambda v: lax.map(once, v), default=jax.vmap(once))


def _linear_model(weight: Array, columns: int) -> GLM:
    """`GLM`, with a firmer penalty where there are few rows per column."""
    penalty: Any = jnp.maximum(GLM.penalty, columns**2 / jnp.maximum(weight.sum(), 1))
    return GLM(penalty)


def prepare(x: Array, weight: Array, classes: int) -> Any:
    """The inputs, their scaling, and the linear model's shared work."""
    centre, scale = standardiser(x, weight)
    # Training would amplify the trace, however faint, that a start fitted to all outcomes leaves.
    stand_in = (jnp.arange(len(x)) % max(classes, 1)).astype(x.dtype)
    linear = _linear_model(weight, x.shape[1]).prepare(x, stand_in, weight, classes)
    return _inputs(x, centre, scale), centre, scale, linear


def train_all(train: Callable[..., tuple[Network, Array]], task: Task, *others: Task) -> Networks:
    """Fit the linear models, and `train` from each: a stack of networks, and whether it settled.

    `train` takes a `Fit`, and then that fit's linear coefficients under each of the other tasks.
    """
    inputs, centre, scale, shared = task.shared
    weights, classes = task.weights, task.classes
    glm = _linear_model(task.weight, task.x.shape[1])
    models = [glm.fit(replace(each, shared=shared)) for each in (task, *others)]
    y = jnp.where(weights > 0, task.y, 0)
    if classes:
        origin = jnp.zeros(len(y), y.dtype)
        spread = unit = origin + 1
    else:
        # The unit is what the linear model leaves unexplained, as that is the network's job.
        share = safe_divide(weights, weights.sum(1, keepdims=True))
        origin = (share * y).sum(1)
        spread, unit = (
            jnp.sqrt((share * (y - fitted) ** 2).sum(1))
            for fitted in (origin[:, None], models[0].predict(task.x))
        )
        unit = jnp.maximum(unit, 1e-3 * spread)
        y = jnp.where(weights > 0, safe_divide(y - origin[:, None], unit[:, None]), 0)
        spread = jnp.maximum(safe_divide(spread, unit), 1)

    def standardised(model: Linear) -> Array:
        intercept = model.intercept + model.slopes @ centre - origin[:, None]
        coef = jnp.dstack([intercept, safe_divide(model.slopes, scale)])
        return safe_divide(coef, unit[:, None, None])

    def one(fit: tuple[Array, ...]) -> tuple[Network, Array]:
        key, inner, *values = fit
        y, weight, spread, linear, *rest = (value.astype(jnp.float32) for value in values)
        sample = Sample(inputs, as_outputs(y, classes), weight, classes)
        return train(Fit(key, sample, inner, linear, spread), *rest)

    fits = (task.keys, task.inner, y, weights, spread, *map(standardised, models))
    parameters, converged = _each(one, fits)
    return Networks(parameters, converged, centre, scale, origin, unit, classes)


def default_minibatch(rows: int) -> int:
    """Larger minibatches for longer data, which can resolve finer structure."""
    return int(np.clip(2 ** int(np.log2(rows) / 2 + 1), 64, 512))


def moved[T](parameters: T, change: T, pace: Array | float) -> T:
    """The parameters after a share `pace` of an optimiser's update."""
    return jax.tree.map(lambda old, by: old + pace * by, parameters, change)


def is_finite(parameters: Any) -> Array:
    """Whether training has not blown up."""
    return jnp.isfinite(ravel_pytree(parameters)[0]).all()


def check_settings(
    learner: Any, counts: tuple[str, ...], may_be_zero: tuple[str, ...] = ()
) -> None:
    """Validate a neural learner, and put its settings in the form in which they compare equal.

    The settings named in `counts` are positive integers, and other traced ones are numbers.
    """
    hidden = learner.hidden
    if not isinstance(hidden, tuple | list) or not all(map(_is_count, hidden)):
        raise ValueError(f"hidden must be a tuple of layer widths such as (64,), not {hidden!r}.")
    object.__setattr__(learner, "hidden", tuple(map(int, hidden)))
    if not callable(learner.activation):
        raise ValueError(
            f"activation must be a function such as jax.nn.relu, not {learner.activation!r}."
        )
    for name in counts if learner.minibatch is None else (*counts, "minibatch"):
        if not _is_count(value := getattr(learner, name)):
            raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    for name in learner.traced:
        if isinstance(value := getattr(learner, name), Array) or name in counts:
            continue
        valid = isinstance(value, Real) and 0 <= float(value) < np.inf
        if not valid or (value == 0 and name not in may_be_zero):
            wanted = "zero or more" if name in may_be_zero else "a positive number"
            raise ValueError(f"{name} must be {wanted}, not {value!r}.")
        object.__setattr__(learner, name, float(value))


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0
