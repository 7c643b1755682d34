"""A Bayesian multilayer perceptron, fitted by variational inference."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxdr.core.learner import Learner, Task
from jaxdr.learners import network
from jaxdr.learners.links import mean_of
from jaxdr.learners.network import Activation, Fit, Network, Networks, Pool

INTERCEPT_PRIOR = 10.0
SIGNAL_PRIOR = 2.5  # standard deviation of the sum of all linear terms
FIRST_SPREAD = 0.01
WARM_UP = 0.3  # share of the steps over which the prior is phased in
BLOCK_STEPS = 50  # steps whose noise is drawn together; drawing costs more than a small step


class Posterior(NamedTuple):
    """A Gaussian over one network's parameters, and a regression's noise."""

    mean: Network
    log_spread: Network  # the linear path's is along the rows of `axes`
    log_noise: Array

    def draw(self, normal: Array, axes: Array) -> Network:
        """The network that a flat vector of standard normal numbers stands for."""
        shift = jax.tree.map(
            lambda log_spread, part: jnp.exp(log_spread) * part,
            self.log_spread,
            ravel_pytree(self.mean)[1](normal),
        )
        return jax.tree.map(jnp.add, self.mean, shift._replace(linear=shift.linear @ axes))

    def divergence(self, axes: Array, linear_precision: Array, prior_scale: Array) -> Array:
        """Kullback-Leibler divergence from the prior, up to a constant.

        Each Cauchy group is normal given an inverse-gamma variance, whose own best variational
        posterior has a closed form and is already substituted here.
        """
        variance = jax.tree.map(lambda log_spread: jnp.exp(2 * log_spread), self.log_spread)
        variance = variance._replace(linear=variance.linear @ axes**2)
        square = jax.tree.map(lambda mean, v: mean**2 + v, self.mean, variance)
        total = (linear_precision * square.linear).sum() / 2
        for layer in (*square.layers, square.head):
            width, inputs = layer.shape
            total += (1 + width) / 2 * jnp.log(prior_scale**2 + inputs * layer.sum(0)).sum()
        return total - sum(part.sum() for part in jax.tree.leaves(self.log_spread))


@dataclass(frozen=True)
class BayesianMLP(Learner):
    """A multilayer perceptron with a Gaussian posterior, fitted by variational inference.

    The score is a linear path plus a network, on standardised covariates. Adam maximises the
    evidence lower bound with reparameterised draws, in float32, starting at `GLM`'s fit.
    Predictions are posterior means, and each posterior draw is one whole network.

    The prior has three parts:

    - Linear path: normal, with standard deviation 10 for the intercept and `2.5 / sqrt(p)` for
      each of `p` slopes, in log odds or in standard deviations of the target.
    - Network: the weights that leave one input or unit are jointly Cauchy, with scale
      `prior_scale / sqrt(inputs of the layer)`. What the data does not need is switched off,
      which leaves the linear model. A regression's network is in units of the linear fit's
      residual standard deviation.
    - Noise of a regression: normal with one variance, a point estimate that is learned with the
      rest, from one prior observation at the linear fit's residual variance.

    The posterior has independent network weights and correlated linear coefficients, so with
    `hidden=()` a regression's is exact given the noise. With hidden layers it is approximate:
    it describes one mode, and understates doubt about structure that it switched off.

    Args:
        hidden: widths of the hidden layers.
        activation: an elementwise JAX function.
        prior_scale: larger values expect more departure from a linear model.
        draws: number of posterior draws, made in mirrored pairs. Predicting costs one pass
            through the network for each.
        steps: Adam steps, rounded up to a multiple of 50. There is no early stopping.
        minibatch: rows per step. The default grows with the data, from 64 to 512.
        learning_rate: Adam's step size, which falls to zero over the second half of the steps.
    """

    hidden: tuple[int, ...] = (16,)
    activation: Activation = jax.nn.silu
    prior_scale: float = 0.5
    draws: int = 50
    steps: int = 1500
    minibatch: int | None = None
    learning_rate: float = 0.03
    traced = ("prior_scale", "learning_rate")
    differentiable = False
    symmetric = True

    def __post_init__(self) -> None:
        network.check_settings(self, counts=("draws", "steps"))

    def batch_size(self, rows: int, columns: int) -> int:
        return 1

    def prepare(self, x: Array, y: Array, weight: Array, classes: int) -> Any:
        return network.prepare(x, weight, classes)

    def fit(self, task: Task) -> Networks:
        return network.train_all(self._train, task)

    def predict(self, state: Networks, x: Array) -> Array:
        return state.predict(x, self.activation, lambda means: means.mean(-1))

    def predict_draws(self, state: Networks, x: Array) -> Array:
        return state.predict(x, self.activation, lambda means: means)

    def converged(self, state: Networks) -> Array:
        return state.converged

    def _train(self, fit: Fit) -> tuple[Network, Array]:
        start_key, step_key, draw_key = jax.random.split(fit.key, 3)
        pool = Pool.of(fit.sample)
        rows = self.minibatch or network.default_minibatch(len(fit.inner))
        precision = _linear_precision(fit)
        axes = _linear_axes(fit, precision)
        start = Network.start(start_key, fit.linear, self.hidden)
        size = sum(part.size for part in jax.tree.leaves(start))
        blocks = -(-self.steps // BLOCK_STEPS)
        optimizer = optax.adam(jnp.float32(self.learning_rate), b2=0.99)

        def objective(posterior: Posterior, step: Array, normal: Array, elapsed: Array) -> Array:
            """The negated evidence lower bound, per unit of weight."""
            drawn = posterior.draw(normal, axes)
            loss = pool.mass * pool.minibatch(step, rows).loss(drawn, self.activation)
            if not fit.sample.classes:
                log_noise = posterior.log_noise
                loss = (loss + 0.5) * jnp.exp(-2 * log_noise) + (pool.mass + 1) * log_noise
            # At full strength from the start, the prior would switch units off before they learn.
            strength = jnp.minimum(1, elapsed / WARM_UP)
            divergence = posterior.divergence(axes, precision, jnp.float32(self.prior_scale))
            return (loss + strength * divergence) / (pool.mass + 1)

        def advance(carry: tuple[Posterior, Any], now: tuple[Array, Array]) -> tuple[Any, None]:
            (posterior, state), (step, normal) = carry, now
            elapsed = step.astype(jnp.float32) / (blocks * BLOCK_STEPS)
            gradient = jax.grad(objective)(posterior, step, normal, elapsed)
            change, state = optimizer.update(gradient, state)
            return (network.moved(posterior, change, jnp.minimum(1, 2 - 2 * elapsed)), state), None

        def block(index: Array, carry: tuple[Posterior, Any]) -> tuple[Posterior, Any]:
            key = jax.random.fold_in(step_key, index)
            normal = jax.random.normal(key, (BLOCK_STEPS, size), jnp.float32)
            steps = index * BLOCK_STEPS + jnp.arange(BLOCK_STEPS, dtype=jnp.int32)
            return lax.scan(advance, carry, (steps, normal))[0]

        narrow = jax.tree.map(lambda mean: jnp.full_like(mean, np.log(FIRST_SPREAD)), start)
        log_spread = narrow._replace(linear=jnp.zeros_like(start.linear))
        first = Posterior(start, log_spread, jnp.float32(0))
        posterior = lax.fori_loop(0, blocks, block, (first, optimizer.init(first)))[0]
        normal = jax.random.normal(draw_key, (-(-self.draws // 2), size), jnp.float32)
        mirrored = jnp.vstack([normal, -normal])[: self.draws]
        return jax.vmap(posterior.draw, (0, None))(mirrored, axes), network.is_finite(posterior)


def _linear_precision(fit: Fit) -> Array:
    """`[1 + p]` prior precisions of the intercept and the slopes."""
    slopes = fit.linear.shape[1] - 1
    precision = jnp.array([INTERCEPT_PRIOR**-2] + [slopes * SIGNAL_PRIOR**-2] * slopes, "float32")
    return precision / fit.spread**2


def _linear_axes(fit: Fit, precision: Array) -> Array:
    """A square root of the linear model's own posterior covariance, `axes.T @ axes`."""
    inputs, weight, classes = fit.sample.inputs, fit.sample.weight, fit.sample.classes
    if classes:
        chance = mean_of(fit.linear @ inputs.T, classes)
        weight = weight * (chance * (1 - chance)).mean(0)
    gram = (inputs.T * weight) @ inputs
    # The extra ridge keeps duplicate columns positive definite under float32 rounding.
    factor = jnp.linalg.cholesky(gram + jnp.diag(precision + 1e-4 * gram.diagonal()))
    return jax.scipy.linalg.solve_triangular(
        factor, jnp.eye(len(gram), dtype=gram.dtype), lower=True
    )
