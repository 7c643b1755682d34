"""How strong a hidden confounder would have to be (Chernozhukov et al., "Long Story Short")."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import brentq

from jaxdr.analysis.results import critical_value
from jaxdr.core.estimate import Moments, pool


@dataclass(frozen=True)
class Confounder:
    """The shares of residual variance that it explains, and how aligned its two biases are."""

    outcome: float
    treatment: float
    correlation: float

    def __post_init__(self) -> None:
        if not (0 <= self.outcome <= 1 and 0 <= self.treatment < 1 and abs(self.correlation) <= 1):
            raise ValueError("cf_y and cf_d must be shares below 1, and rho between -1 and 1.")

    @property
    def strength(self) -> float:
        """The largest bias, in units of the outcome's and the representer's spread."""
        return abs(self.correlation) * (self.outcome * self.treatment / (1 - self.treatment)) ** 0.5


def bounds(
    elements: Moments, confounder: Confounder, level: float, null: float, freedom: float
) -> dict[str, float]:
    """One row of the sensitivity table, from one effect's `[repeats, 4]` elements."""
    value, covariance = np.asarray(elements.value), np.asarray(elements.covariance)
    # The doubly robust second moment can come out negative; the plain one cannot.
    used = [0, 1, 2 if (value[:, 2] > 0).all() else 3]
    (effect, variance, moment), covariance = value[:, used].T, covariance[:, used][:, :, used]
    scale = np.sqrt(variance * moment)
    one_sided = critical_value(2 * level - 1, freedom)

    def shifted(strength: float) -> tuple[float, float]:
        """The effect moved by a signed bias, and the confidence limit beyond it."""
        bias = strength * scale
        gradient = np.stack([np.ones_like(bias), bias / (2 * variance), bias / (2 * moment)], 1)
        se = np.sqrt(np.einsum("ri,rij,rj->r", gradient, covariance, gradient))
        centre, se = pool(effect + bias, se)
        return float(centre), float(centre + np.copysign(one_sided * se, strength))

    estimate = shifted(0.0)[0]
    toward_null = -1.0 if estimate > null else 1.0

    def robustness(which: int) -> float:
        """The equal shares at which the bound (0) or its limit (1) reaches the null."""

        def distance(share: float) -> float:
            strength = Confounder(share, share, confounder.correlation).strength
            return toward_null * (null - shifted(toward_null * strength)[which])

        most = 1 - 1e-12
        return 0.0 if distance(0) <= 0 else 1.0 if distance(most) > 0 else brentq(distance, 0, most)

    (low, lower), (high, upper) = shifted(-float(confounder.strength)), shifted(confounder.strength)
    return {
        "estimate": estimate,
        "bound_lower": low,
        "bound_upper": high,
        "lower": lower,
        "upper": upper,
        "robustness": robustness(0),
        "robustness_limit": robustness(1),
    }


def e_value(ratio: np.ndarray) -> np.ndarray:
    """The risk ratio with both treatment and outcome that would explain this one away."""
    ratio = np.maximum(ratio, 1 / ratio)
    return ratio + np.sqrt(ratio * (ratio - 1))
