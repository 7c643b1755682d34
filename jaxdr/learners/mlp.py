"""A multilayer perceptron that starts at the linear fit and stops early."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxdr.core.learner import Learner, Task
from jaxdr.learners import network
from jaxdr.learners.network import Activation, Fit, Network, Networks, Pool, Sample
from jaxdr.learners.scaling import safe_divide

VALIDATION_PARTS = 5
VALIDATION_ROWS = 4096
ROUND_STEPS = (8, 32)  # between validations: one epoch, within these limits
TOLERANCE = 1e-3  # the relative fall in validation loss that counts as progress
CONVINCING = 1.5  # standard errors of gain from which the network counts in full
FINISHING_STEPS = 32  # at least
GROUP_PENALTY = 3.0  # relative to the penalty on squares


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
    """A multilayer perceptron beside a linear path, trained with optax and stopped early.

    The score is a linear path plus a network, on standardised covariates, in float32. Each fit
    holds out a fifth of its own training rows. It starts at `GLM`'s fit to the others, with a
    zero last layer, and takes minibatch steps until the held-out loss stops falling. The best
    point then trains half as long again on all the training rows, at a falling rate.

    If the gain on the held-out rows is under 1.5 standard errors, the result is shrunk towards
    the linear fit to all the training rows. With no gain, or no rows to hold out, it is that fit.
    The linear fits' ridge penalty is `GLM`'s, or `p**2 / n` if that is larger.

    Args:
        hidden: widths of the hidden layers.
        activation: an elementwise JAX function.
        optimizer: a function from a learning rate to an optax optimiser, such as `optax.adamw`.
            A ready optimiser such as `optax.adam(1e-3)` works too, and overrides
            `learning_rate`; reuse the object, since each new one compiles again.
        learning_rate: passed to `optimizer`.
        penalty: strength of the prior on the network's weights, which fades as rows grow. It is
            a ridge, with a group lasso on the weights that leave each input of a hidden layer.
        minibatch: rows per step. The default grows with the data, from 64 to 512.
        patience: validations without progress before stopping; long runs wait a little longer.
            There is one validation per epoch, but at least 8 and at most 32 steps apart.
        max_steps: limit on the steps before stopping. A fit that reaches it, or that blows up,
            is reported as not converged.
    """

    hidden: tuple[int, ...] = (32,)
    activation: Activation = jax.nn.silu
    optimizer: Callable[[Any], Any] | optax.GradientTransformation = optax.adam
    learning_rate: float = 0.03
    penalty: float = 1.0
    minibatch: int | None = None
    patience: int = 10
    max_steps: int = 50_000
    traced = ("learning_rate", "penalty", "patience", "max_steps")
    differentiable = False
    symmetric = True

    def __post_init__(self) -> None:
        network.check_settings(self, counts=("patience", "max_steps"), may_be_zero=("penalty",))
        ready = isinstance(self.optimizer, optax.GradientTransformation)
        if not ready and not callable(self.optimizer):
            raise ValueError(
                f"optimizer must be like optax.adam or optax.adam(1e-3), not {self.optimizer!r}."
            )

    def batch_size(self, rows: int, columns: int) -> int:
        return 1

    def prepare(self, x: Array, y: Array, weight: Array, classes: int) -> Any:
        return network.prepare(x, weight, classes)

    def fit(self, task: Task) -> Networks:
        # A start that had seen the held-out rows would look too good to beat on small data.
        split = task.split
        kept = ~_held_out(split.inner) * (1 if split.resample is None else split.resample)
        partial = replace(task, split=replace(split, resample=kept))
        return network.train_all(self._train, task, partial)

    def predict(self, state: Networks, x: Array) -> Array:
        return state.predict(x, self.activation, lambda means: means[..., 0])

    def converged(self, state: Networks) -> Array:
        return state.converged

    def _train(self, fit: Fit, partial_linear: Array) -> tuple[Network, Array]:
        optimizer = self.optimizer
        if callable(optimizer):
            optimizer = optimizer(jnp.float32(self.learning_rate))
        held_out = _held_out(fit.inner)
        training, everything = Pool.of(fit.sample, ~held_out), Pool.of(fit.sample)
        rows = self.minibatch or network.default_minibatch(len(held_out))
        penalty = jnp.float32(self.penalty) / jnp.maximum(everything.mass, 1)

        def advance(now: Progress, pool: Pool, loss: Array, pace: Array | float) -> Progress:
            batch = pool.minibatch(now.step, rows)
            # A prior weighs against the squared error in proportion to the noise variance.
            strength = penalty * (1 if batch.classes else jnp.minimum(2 * loss, 1))
            gradient = jax.grad(
                lambda net: batch.loss(net, self.activation) + strength * _complexity(net)
            )(now.network)
            change, state = optimizer.update(gradient, now.optimizer_state, now.network)
            return Progress(network.moved(now.network, change, pace), state, now.step + 1)

        start = Network.start(fit.key, partial_linear, self.hidden)
        size = min(len(held_out) // VALIDATION_PARTS + 1, VALIDATION_ROWS)
        validation = Pool.of(fit.sample, held_out).at_most(size)
        best, settled = self._search(
            Progress(start, optimizer.init(start), jnp.int32(0)),
            lambda now, loss: advance(now, training, loss, 1.0),
            validation,
            jnp.clip(training.count // rows, *ROUND_STEPS),
        )
        trust = self._trust(start, best.progress.network, validation) * (training.count > 0)
        steps = (trust > 0) * jnp.maximum(best.progress.step // 2, FINISHING_STEPS)
        finished = lax.fori_loop(
            0,
            steps,
            lambda done, now: advance(now, everything, best.loss, 1 - jnp.float32(done) / steps),
            best.progress,
        )
        linear, layers, head = finished.network
        final = Network(fit.linear + trust * (linear - fit.linear), layers, trust * head)
        return jax.tree.map(lambda part: part[None], final), settled & network.is_finite(final)

    def _trust(self, start: Network, best: Network, validation: Sample) -> Array:
        """How far to go from the linear fit towards the network, from zero to one.

        The best of many tries often beats the start by chance, so this rises with the gain in
        validation loss as counted in standard errors.
        """
        before, after = (validation.row_losses(net, self.activation) for net in (start, best))
        gain = validation.weight @ (before - after)
        error = jnp.linalg.norm(validation.weight * (before - after - gain))
        return jnp.clip(safe_divide(gain, error) / CONVINCING, 0, 1)

    def _search(
        self,
        first: Progress,
        advance: Callable[[Progress, Array], Progress],
        validation: Sample,
        steps: Array,
    ) -> tuple[Best, Array]:
        """Train in rounds of `steps`; return the best point, and whether progress had ended."""

        def one_round(carry: tuple[Progress, Best]) -> tuple[Progress, Best]:
            now, best = carry

            def step(done: Array, carry: tuple[Progress, Network]) -> tuple[Progress, Network]:
                now = advance(carry[0], best.loss)
                gap = jax.tree.map(jnp.subtract, now.network, carry[1])
                return now, network.moved(carry[1], gap, 1 / jnp.float32(done + 1))

            # The round's average network is free of most of the minibatches' noise.
            now, average = lax.fori_loop(0, steps, step, (now, now.network))
            new = Best(now._replace(network=average), validation.loss(average, self.activation))
            better = new.loss < best.loss * (1 - TOLERANCE)
            return now, jax.tree.map(lambda a, b: jnp.where(better, a, b), new, best)

        def hopeful(now: Progress, best: Best) -> Array:
            reached = best.progress.step
            return now.step - reached < self.patience * steps + reached // 4

        last, best = lax.while_loop(
            lambda carry: hopeful(*carry) & (carry[0].step < self.max_steps),
            one_round,
            (first, Best(first, validation.loss(first.network, self.activation))),
        )
        return best, ~hopeful(last, best) & network.is_finite(last.network)


def _held_out(inner: Array) -> Array:
    return inner % VALIDATION_PARTS == 0


def _complexity(net: Network) -> Array:
    """The negative log prior of the weights; the linear path is free."""
    total = (net.head**2).sum() / 2
    for layer in net.layers:
        by_input = (layer**2).sum(0)
        total += (by_input / 2 + GROUP_PENALTY * jnp.sqrt(by_input + 1e-4)).sum()
    return total
