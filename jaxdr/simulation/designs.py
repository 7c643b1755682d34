"""Ready designs. Each is a function from a key to one data set, and knows its `truth`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.nn import sigmoid
from jax.random import bernoulli, normal, split

from jaxdr.batch.runner import as_key
from jaxdr.core.tracing import HostOrDevice, compiled

Data = tuple[Array, ...]


@dataclass(frozen=True)
class Design:
    """A generator of `(x, a, y)`, followed by `z` where there are instruments.

    Args:
        n: rows in a data set.
    """

    n: int = 1000

    def __call__(self, key: Array) -> Data:
        raise NotImplementedError

    def frame(self, seed: Any = 0) -> pd.DataFrame:
        """One data set with the columns `x1, x2, ...`, `a`, `y`, and `z1, ...` if any."""
        with jax.enable_x64(True):
            data = jax.device_get(_draw(self, as_key(seed)))
        columns: dict[str, np.ndarray] = {}
        for name, values in zip("xayz", data, strict=False):
            names = (
                [name] if values.ndim == 1 else [f"{name}{k + 1}" for k in range(values.shape[1])]
            )
            columns.update(zip(names, values.reshape(self.n, -1).T.astype(float), strict=True))
        return pd.DataFrame(columns)


@compiled("design")
def _draw(design: Design, key: HostOrDevice) -> Data:
    return design(jax.random.wrap_key_data(key))


def _normal_grid() -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a mean over a standard normal variable."""
    nodes = np.linspace(-8, 8, 801)
    return nodes, np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()


def _expit(score: Any) -> Any:
    return 1 / (1 + np.exp(-score))


@dataclass(frozen=True)
class Linear(Design):
    """Normal covariates, a logistic propensity and a linear outcome, with an average effect of 1.

    Args:
        p: the number of covariates.
        confounding: the standard deviation of the propensity's logit; overlap is poor from 2.
        intercept: of that logit; -4 treats about 2% of the rows.
    """

    p: int = 5
    confounding: float = 0.7
    intercept: float = 0.0
    truth = 1.0

    def __call__(self, key: Array) -> Data:
        keys = split(key, 3)
        x = normal(keys[0], (self.n, self.p))
        index = x.sum(1) / self.p**0.5
        a = bernoulli(keys[1], sigmoid(self.intercept + self.confounding * index))
        return x, a, index + a * (1 + 0.5 * x[:, 0]) + normal(keys[2], (self.n,))


@dataclass(frozen=True)
class Nonlinear(Design):
    """Confounding through a square, a wave and a product, which main-terms models leave in.

    The average effect is 1.
    """

    truth = 1.0

    def __call__(self, key: Array) -> Data:
        keys = split(key, 3)
        x = jax.random.uniform(keys[0], (self.n, 5), minval=-2, maxval=2)
        square, wave, product = x[:, 0] ** 2 - 4 / 3, jnp.sin(2 * x[:, 1]), x[:, 2] * x[:, 3]
        a = bernoulli(keys[1], sigmoid(0.5 * square + 0.5 * wave + 0.15 * product))
        y = square + wave + 0.3 * product + x[:, 4] + a * (1 + 0.5 * x[:, 4])
        return x, a, y + normal(keys[2], (self.n,))


@dataclass(frozen=True)
class Eager(Design):
    """A design like the EAGeR simulation of Zhong et al. (2021), with a binary outcome.

    Theirs resamples a private trial, so this one keeps only its published odds ratios, and
    invents the covariates' distributions and the intercepts. The covariates are eligibility,
    earlier losses, age, months of trying, body mass index and arterial pressure.

    Args:
        trial: randomise 3:1 within the eligibility strata, rather than confound.
    """

    n: int = 200
    trial: bool = False

    @staticmethod
    def _logit(a: Any, eligible: Any, mass: Any) -> Any:
        return -0.75 + np.log(1.75).item() * a + 0.3 * eligible + np.log(0.95).item() * 6 * mass

    @property
    def truth(self) -> float:
        """The risk difference."""
        mass, weight = _normal_grid()
        eligible = np.arange(2)[:, None]
        risks = [_expit(self._logit(a, eligible, mass)) @ weight for a in (0, 1)]
        return float((risks[1] - risks[0]).mean())

    def __call__(self, key: Array) -> Data:
        keys = split(key, 4)
        age, months, mass, pressure = normal(keys[0], (4, self.n))
        eligible, losses = bernoulli(keys[1], jnp.array([[0.5], [0.33]]), (2, self.n)) * 1.0
        columns = [eligible, 1 + losses, 29 + 5 * age, 4 * jnp.exp(0.6 * months), 26 + 6 * mass]
        odds = 1.75**eligible * 1.01 ** (5 * age) * 0.98 ** (6 * mass)
        a = bernoulli(keys[2], 0.25 + 0.5 * eligible if self.trial else odds / (1 + odds))
        y = bernoulli(keys[3], sigmoid(self._logit(a, eligible, mass)))
        return jnp.stack([*columns, 85 + 9 * pressure], 1), a, y


@dataclass(frozen=True)
class HiddenConfounder(Design):
    """The binary design of the `bnns` package's TMLE example, with an unmeasured confounder.

    `truth` is the value that the covariates identify, and `causal_effect` the real effect.
    """

    @staticmethod
    def _logits(x1: Any, x2: Any, hidden: Any, a: Any) -> tuple[Any, Any]:
        return 0.5 * x1 - 0.5 * x2 + 0.8 * hidden, 1 + 2 * x1**2 - 1.5 * x2 + 1.2 * a + 1.5 * hidden

    def _effect(self, confounded: bool) -> float:
        nodes, weight = _normal_grid()
        means = []
        for a in (0, 1):
            logits = self._logits(nodes[:, None], nodes, np.arange(2)[:, None, None], a)
            chance, risk = map(_expit, logits)
            hidden = (chance if a else 1 - chance) if confounded else np.ones_like(risk)
            means.append(weight @ np.average(risk, axis=0, weights=hidden) @ weight)
        return float(means[1] - means[0])

    @property
    def truth(self) -> float:
        """The adjusted risk difference, about 0.0857."""
        return self._effect(confounded=True)

    @property
    def causal_effect(self) -> float:
        """The risk difference of an intervention, about 0.0685."""
        return self._effect(confounded=False)

    def __call__(self, key: Array) -> Data:
        keys = split(key, 4)
        x, hidden = normal(keys[0], (self.n, 2)), bernoulli(keys[1], 0.5, (self.n,))
        a = bernoulli(keys[2], sigmoid(self._logits(x[:, 0], x[:, 1], hidden, 0)[0]))
        return x, a, bernoulli(keys[3], sigmoid(self._logits(x[:, 0], x[:, 1], hidden, a)[1]))


@dataclass(frozen=True)
class TwoTreatments(Design):
    """Two binary treatments whose slopes rank them the wrong way round (Lal, Chou and Schaefer).

    `truth` holds the two average effects, and `slopes` what the partially linear model finds.
    """

    n: int = 100_000
    chances = np.array([[0.01, 0.5], [0.5, 0.01]])  # [x, treatment]
    effects = np.array([[-3.0, -2.0], [3.0, 3.0]])
    truth = effects.mean(0)
    slopes = np.average(effects, axis=0, weights=chances * (1 - chances))

    def __call__(self, key: Array) -> Data:
        keys = split(key, 3)
        x = bernoulli(keys[0], 0.5, (self.n, 1))
        a = bernoulli(keys[1], jnp.where(x, self.chances[1], self.chances[0]))
        effects = jnp.where(x, self.effects[1], self.effects[0])
        return x, a, 1 - 3 * x[:, 0] + (a * effects).sum(1) + normal(keys[2], (self.n,))


@dataclass(frozen=True)
class NonlinearInstrument(Design):
    """The design of the IVDML package's examples: the instrument acts through `sin(2 z)`.

    Args:
        heterogeneous: the effect is `-2 cos(x1)`, which `effect` gives, rather than `truth`, -2.
    """

    n: int = 200
    heterogeneous: bool = False
    truth = -2.0

    def effect(self, x: Any) -> Any:
        """The effect at this value of the covariate."""
        return -2 * (jnp.cos(x) if self.heterogeneous else jnp.ones_like(x))

    def __call__(self, key: Array) -> Data:
        z, spread, hidden, *noise = normal(key, (5, self.n))
        x = z + spread
        a = jnp.sin(2 * z) - 2 * jnp.exp(-(x**2)) + hidden + 0.5 * noise[0]
        return x[:, None], a, self.effect(x) * a + jnp.tanh(x) - hidden + 0.5 * noise[1], z[:, None]


@dataclass(frozen=True)
class LinearInstruments(Design):
    """A linear model with strong hidden confounding and an effect of 1.

    Args:
        instruments: how many.
        strength: the expected first-stage F statistic of each, less one; weak under 10.
    """

    instruments: int = 1
    strength: float = 1.0
    truth = 1.0

    def __call__(self, key: Array) -> Data:
        draws = normal(key, (self.n, 4 + self.instruments))
        x, (hidden, noise) = draws[:, :2], draws[:, 2:4].T
        z = draws[:, 4:] + 0.5 * x[:, :1]
        a = z.sum(1) * (self.strength / self.n) ** 0.5 + x[:, 0] + hidden
        return x, a, a + x.sum(1) + 0.95 * hidden + 0.31 * noise, z


@dataclass(frozen=True)
class Compliers(Design):
    """A binary instrument with non-compliance on both sides; the compliers' effect is 1."""

    truth = 1.0

    def __call__(self, key: Array) -> Data:
        keys = split(key, 3)
        x, (hidden, noise) = normal(keys[0], (self.n, 3)), normal(keys[1], (2, self.n))
        z = bernoulli(keys[2], sigmoid(0.5 * x[:, 0]))
        a = jnp.where(jnp.abs(hidden) < 1, z, hidden > 0)
        return x, a, a * (1 + (hidden > 1)) + x.sum(1) + hidden + noise, z[:, None]
