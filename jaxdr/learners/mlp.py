"""A multilayer perceptron that starts at the linear fit and stops early."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxdr.core.learner import Learner, Task
from jaxdr.learners import network
from jaxdr.learners.network import Activation, Fit, Network, Networks, Pool

VALIDATION_PARTS = 5
VALIDATION_ROWS = 4096
ROUND_STEPS = (8, 64)
TOLERANCE = 1e-3
FINISH = 0.5


class Progress(NamedTuple):
    """Where training stands."""

    network: Network
    optimizer_state: Any
    step: Array


class Best(NamedTuple):
    """The point of training with the lowest validation loss so far."""

    progress: Progress
    loss: Array


@dataclass(frozen=True)
class MLP(Learner):
    """A multilayer perceptron beside a linear path, trained with optax."""

    hidden: tuple[int, ...] = (32,)
    activation: Activation = jax.nn.relu
    optimizer: Callable[[Any], Any] | optax.GradientTransformation = optax.adam
    learning_rate: float = 0.02
    penalty: float = 1.0
    minibatch: int | None = None
    patience: int = 5
    max_steps: int = 20_000
    traced = ("learning_rate", "penalty")
    differentiable = False

    def __post_init__(self) -> None:
        network.check_settings(self, ("patience", "max_steps"))
        if not (callable(self.optimizer) or isinstance(self.optimizer, optax.GradientTransformation)):
            raise ValueError(
                f"optimizer must be like optax.adam or optax.adam(1e-3), not {self.optimizer!r}."
            )

    def batch_size(self, rows: int, columns: int) -> int:
        return 1

    def prepare(self, x: Array, y: Array, weight: Array, classes: int) -> Any:
        return network.prepare(x, weight, classes)

    def fit(self, task: Task) -> Networks:
        return network.train_all(self._train, task)

    def predict(self, state: Networks, x: Array) -> Array:
        return state.predict(x, self.activation, lambda means: means[..., 0])

    def _train(self, fit: Fit) -> Any:
        optimizer = self.optimizer
        if callable(optimizer):
            optimizer = optimizer(jnp.float32(self.learning_rate))
        rows = self.minibatch or network.default_minibatch(len(fit.inner))
        held_out = fit.inner % VALIDATION_PARTS == 0
        training, everything = Pool.of(fit.sample, ~held_out), Pool.of(fit.sample)
        size = min(len(held_out) // VALIDATION_PARTS + 1, VALIDATION_ROWS)
        validation = Pool.of(fit.sample, held_out).at_most(size)
        decay = jnp.float32(self.penalty) / jnp.maximum(everything.mass, 1)

        def advance(now: Progress, pool: Pool, pace: Array | float) -> Progress:
            batch = pool.minibatch(now.step, rows)

            def objective(net: Network) -> Array:
                size = sum((layer**2).sum() for layer in (*net.layers, net.head))
                return batch.loss(net, self.activation) + decay * size / 2

            gradient = jax.grad(objective)(now.network)
            change, state = optimizer.update(gradient, now.optimizer_state, now.network)
            moved = jax.tree.map(lambda old, by: old + pace * by, now.network, change)
            return Progress(moved, state, now.step + 1)

        steps = jnp.clip(training.count // rows, *ROUND_STEPS)

        def one_round(carry: tuple[Progress, Best]) -> tuple[Progress, Best]:
            now, best = carry

            def step(_: Array, c: Any) -> Any:
                now = advance(c[0], training, 1.0)
                return now, jax.tree.map(jnp.add, c[1], now.network)

            now, total = lax.fori_loop(0, steps, step, (now, jax.tree.map(jnp.zeros_like, now.network)))
            mean = jax.tree.map(lambda t: t / steps, total)
            new = Best(now._replace(network=mean), validation.loss(mean, self.activation))
            better = new.loss < best.loss * (1 - TOLERANCE)
            return now, jax.tree.map(lambda a, b: jnp.where(better, a, b), new, best)

        def improving(carry: tuple[Progress, Best]) -> Array:
            now, best = carry
            waited = now.step - best.progress.step
            return (waited < self.patience * steps + best.progress.step // 4) & (now.step < self.max_steps)

        start = Network.start(fit.key, fit.linear, self.hidden)
        first = Progress(start, optimizer.init(start), jnp.int32(0))
        best = Best(first, validation.loss(start, self.activation))
        last, best = lax.while_loop(improving, one_round, (first, best))
        finish = (best.progress.step * FINISH).astype(jnp.int32)
        final = lax.fori_loop(
            0,
            finish,
            lambda i, now: advance(now, everything, 1 - jnp.float32(i) / finish),
            best.progress,
        )
        return jax.tree.map(lambda part: part[None], final.network), last.step + finish
