"""Mean outcomes under each arm of a treatment, in the whole population or a part of it."""

import jax.numpy as jnp
from jax import Array

from jaxdr.core.estimate import Estimate
from jaxdr.core.score import solve
from jaxdr.core.tracing import HostOrDevice, record

TARGETS = ("ate", "att", "atc", "ato")
TINY = 1e-15  # keeps an arm that a row could not take from giving 0 / 0


@record
class Arms:
    """Observed data and nuisance predictions, with arms first and rows last.

    A target population weighs covariates by some `h(g)`. The efficient score of arm `k` there is
    `member * (q_k - theta) + own_k * inverse_k * (y - q_k)`, with `member` the derivative of `h`
    in the row's own arm and `inverse_k = h / (g_k * response_k)`.
    """

    y: Array  # [n], zero where it is not observed
    own: Array  # [arms, n] one where the row took the arm and its outcome was observed
    q: Array  # [arms, n]
    member: Array  # [n]
    inverse: Array  # [arms, n]

    @staticmethod
    def of(
        y: Array,
        a: Array,
        q: Array,
        g: Array,
        target: str = "ate",
        missing: tuple[HostOrDevice, HostOrDevice] | None = None,
    ) -> Arms:
        """`g` is `[arms, n]`; `missing` holds `observed [n]` and its probability `[arms, n]`."""
        took = a == jnp.arange(len(g))[:, None]
        inverse = inverse_weights(g, target)
        if target == "ato":
            member = of_own_arm(took, inverse) ** 2
        else:
            member = (
                jnp.ones_like(y) if target == "ate" else took[int(target == "att")].astype(g.dtype)
            )
        if missing is not None:
            observed, response = missing
            y, took = jnp.where(observed, y, 0), took & observed
            inverse = inverse / jnp.maximum(response, TINY)
        return Arms(y, took, q, member, inverse)

    def correction(self, q: Array) -> Array:
        """`[arms, n]` inverse-weighted residuals."""
        return jnp.where(self.own, self.inverse * (self.y - q), 0)

    def score(self) -> tuple[Array, Array]:
        """The `a` and `b` of the AIPW score (Robins, Rotnitzky and Zhao, 1994)."""
        return self.member, self.member * self.q + self.correction(self.q)

    def aipw(self, weights: Array) -> Estimate:
        """Augmented inverse probability weighting."""
        return solve(*self.score(), weights)

    def gcomp(self, weights: Array) -> Estimate:
        """G-computation. Its influence function ignores that `q` was fitted."""
        return solve(self.member, self.member * self.q, weights)

    def ipw(self, weights: Array) -> Estimate:
        """Stabilised inverse weighting. Its influence function ignores that `g` was fitted."""
        inverse = jnp.where(self.own, self.inverse, 0)
        return solve(inverse, inverse * self.y, weights)

    def naive(self, weights: Array) -> Estimate:
        """Each arm's plain mean."""
        return solve(self.own.astype(self.y.dtype), self.own * self.y, weights)


def inverse_weights(g: HostOrDevice, target: str) -> HostOrDevice:
    """`[arms, n]` weights `h / g` that carry each arm to the target population; NumPy or JAX."""
    if target not in TARGETS:
        raise ValueError(f"target must be one of {TARGETS}, not {target!r}.")
    g = g.clip(min=TINY)
    if target == "ato":
        return 1 / g / (1 / g).sum(0)
    return (1 if target == "ate" else g[int(target == "att")]) / g


def of_own_arm(own: Array, values: Array) -> Array:
    """From `[arms, ...]` values, those of each row's own arm; zero for a row with none."""
    chosen = jnp.where(own, values, 0)
    # Adding two slices fuses with its neighbours, where a reduction makes a pass of its own.
    return chosen[0] + chosen[1] if len(own) == 2 else chosen.sum(0)


def automatic_floors(own: HostOrDevice, weights: HostOrDevice) -> HostOrDevice:
    """`share * min(0.1, 5 / (sqrt(m) * log(m)))` for each arm of `m` rows; NumPy or JAX."""
    xp = weights.__array_namespace__()
    rows = xp.maximum((own & (weights > 0)).sum(1), 2).astype(weights.dtype)
    share = (own * weights).sum(1) / weights.sum()
    return share * xp.minimum(0.1, 5 / (xp.sqrt(rows) * xp.log(rows)))


def raise_to_floors(
    g: HostOrDevice, response: HostOrDevice | None, floors: HostOrDevice, target: str
) -> tuple[HostOrDevice, HostOrDevice | None]:
    """Floor each arm's chance of being taken and observed; NumPy or JAX.

    A propensity that the target cancels is left alone: its weight is bounded already.
    """
    xp = g.__array_namespace__()
    arm = xp.arange(len(g))[:, None]
    cancels = {"ate": arm < 0, "att": arm > 0, "atc": arm == 0, "ato": arm >= 0}[target]
    floors = floors[:, None]
    g = xp.where(cancels, g, xp.maximum(g, floors))
    if response is not None:
        response = xp.maximum(response, floors / xp.where(cancels, 1, g.clip(min=TINY)))
    return g, response
