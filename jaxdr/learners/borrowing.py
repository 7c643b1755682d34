"""The full-sample Hessian that a batch of fits borrows, and the check that it suits each one."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.learners.likelihood import PAIR_CELLS, Problem, column_pairs
from jaxdr.learners.linalg import inverse_root, is_positive
from jaxdr.learners.scaling import safe_divide

ROWS_PER_COLUMN = 6
LEAST_CURVATURE = 0.003  # as a share of the borrowed Hessian's


class Witnesses(NamedTuple):
    """A few rows, the unusual ones first, from which a fit's own Hessian is cheap to estimate."""

    rows: Array
    stand_for: Array  # how many rows each of them represents
    pairs: Array | None  # of their columns
    hessian: Array  # the full sample's, per unit of weight

    @staticmethod
    def of(problem: Problem, hessian: Array) -> Witnesses:
        """By priority sampling, with multiples of the golden ratio for its uniform draws."""
        design, (d, n) = problem.design, problem.design.shape
        # A column at a time, as squaring them all at once would copy the design.
        length = lax.scan(lambda total, column: (total + column**2, None), design[0], design)[0]
        importance = problem.weights[0] * length
        count = min(ROWS_PER_COLUMN * len(hessian), n)
        draws = (jnp.arange(1, n + 1, dtype=jnp.uint32) * np.uint32(0x9E3779B9)).astype(jnp.float32)
        priority, rows = lax.top_k(importance.astype(jnp.float32) * 2.0**32 / draws, count)
        stand_for = jnp.maximum(safe_divide(priority[-1], importance[rows]), 1)
        pairs = column_pairs(design[:, rows]) if count * d * d <= PAIR_CELLS else None
        return Witnesses(rows, stand_for, pairs, hessian)

    def vouch_for(self, problem: Problem, start: Array) -> Array:
        """`[fits]`, whether each is curved in every direction in which the full sample is.

        A fit that lacks a whole level or cluster is flat along its coefficient. Borrowed steps
        there are tiny, so they would pass for convergence and leave the full-sample value, which
        was fitted to the very rows that are to be predicted.
        """
        few = problem.take(self.rows)
        few = replace(few, weights=few.weights * self.stand_for, pairs=self.pairs)
        own = few.hessian(start) / problem.mass[:, None, None]
        return is_positive(own - LEAST_CURVATURE * self.hessian)


class Borrowed(NamedTuple):
    """The inverse Hessian per unit of weight."""

    inverse: Array
    witnesses: Witnesses | None  # not needed where an exact last step is cheap for every fit

    @staticmethod
    def of(problem: Problem, coef: Array) -> Borrowed:
        """From a problem with one fit, near its optimum."""
        hessian = problem.hessian(coef) / problem.mass
        root = inverse_root(hessian)[0]
        witnesses = Witnesses.of(problem, hessian[0]) if problem.pairs is None else None
        return Borrowed(root.T @ root, witnesses)
