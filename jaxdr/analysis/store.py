"""Fit once, ask many times: the out-of-fold predictions of every repeat."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdr.batch.runner import Runner
from jaxdr.batch.sizing import Compute, chunks_at_once, memory_budget, repeats_per_chunk
from jaxdr.batch.threads import side_by_side
from jaxdr.core.folds import Units, draw_split, resampled
from jaxdr.core.nuisances import Models, Nuisances, cross_fit
from jaxdr.core.score import Rows

SUPPLIED_CELLS = 2**20  # plays the part of `Learner.batch_size` for predictions that are given


class Inputs(NamedTuple):
    """What goes to each device, once."""

    question: Any
    rows: Rows
    models: Models
    units: Units
    key: Array
    given_folds: Array | None


@dataclass(frozen=True)
class Plan:
    """How the predictions come about."""

    folds: int
    repeats: int
    supplied: dict[str, np.ndarray]  # [repeats or 1, k, n]
    compute: Compute
    bootstrap: bool = False


class Store:
    """Predictions, kept within a memory budget and otherwise made again from the seed.

    Attributes:
        status: for each nuisance, the convergence and stack members of its fits, once asked.
    """

    def __init__(self, inputs: Inputs, plan: Plan) -> None:
        self.plan = plan
        self.status: dict[str, Any] = {}
        self._kept: dict[int, Nuisances] = {}
        regressions = [one for part in inputs.models.values() for one in part]
        n = len(inputs.rows.weights)
        fits = min(
            [one.batch_size for one in regressions]
            + [SUPPLIED_CELLS // values[0].size for values in plan.supplied.values()]
        )
        size = plan.compute.chunk_size or repeats_per_chunk(fits, plan.folds, n, plan.repeats)
        # Host learners are run in parallel by joblib, whose settings belong to the calling thread.
        on_host = any(r.learner.on_host for r in regressions)
        threads = 0 if on_host else chunks_at_once(size * plan.folds * n)
        label = ("Bootstrap" if plan.bootstrap else "Repeats") if plan.compute.progress else None
        self._runner = Runner(inputs, plan.repeats, size, threads, label)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": jax.device_get(self._kept)}

    @property
    def inputs(self) -> Inputs:
        """The data and the models."""
        return self._runner.data

    def bootstrap(self, names: list[str], draws: int) -> Store:
        """Full-sample fits of the named nuisances, each under other random weights."""
        models = {
            name: tuple(replace(regression, shifts=()) for regression in part)
            for name, part in self.inputs.models.items()
            if name in names
        }
        # The nuisances that are not asked about only need the right shape.
        others = {
            name: values[None]
            for name, values in self.repeat(0).items()
            if name not in models and name != "fold"
        }
        inputs = self.inputs._replace(models=models, given_folds=None)
        return Store(inputs, Plan(1, draws, others, self.plan.compute, bootstrap=True))

    def ask(self, question: Callable[[Inputs, Nuisances], Any]) -> Any:
        """A question's answers for all repeats, as NumPy arrays with the repeats first."""
        first = not self.status

        def work(inputs: Inputs, lanes: np.ndarray) -> Any:
            nuisances, status = self._chunk(inputs, lanes)
            return question(inputs, nuisances), status if first else {}

        with jax.enable_x64(True):
            answers, status = self._runner.map(work)
        self.status = self.status or status
        return jax.tree.map(lambda a: a.astype(float) if a.dtype == np.float32 else a, answers)

    def repeat(self, number: int) -> dict[str, np.ndarray]:
        """One repeat's `[k, n]` predictions by name, with its `fold`."""
        chunk, lane = divmod(number, self._runner.size)
        with jax.enable_x64(True):
            nuisances = self._runner.call(self._chunk, chunk)[0]
        answers = {
            name: tuple(np.asarray(part)[:, :, lane : lane + 1] for part in parts)
            for name, parts in nuisances.answers.items()
        }
        one = Nuisances(answers, {}, np.asarray(nuisances.folds)[lane : lane + 1])
        return {name: values[0] for name, values in one.columns().items()}

    def _chunk(self, inputs: Inputs, lanes: np.ndarray) -> tuple[Nuisances, dict[str, Any]]:
        if (kept := self._kept.get(lanes[0])) is not None:
            return kept, {}
        plan = self.plan
        split = draw_split(inputs.key, inputs.units, lanes, plan.folds, inputs.given_folds)
        if plan.bootstrap:
            split = resampled(split, inputs.units, inputs.rows.weights)
        # A lone chunk has no other beside it to keep a second core busy.
        each = side_by_side if self._runner.chunks == 1 < self._runner.threads else map
        nuisances, status = cross_fit(inputs.models, split, each)
        for name, values in plan.supplied.items():
            chunk = values.take(lanes, axis=0, mode="clip").astype(plan.compute.dtype, copy=False)
            nuisances.answers[name] = (jax.device_put(chunk.swapaxes(0, 1)[:, None]),)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(nuisances))
        budget = memory_budget() if plan.compute.memory is None else plan.compute.memory
        # Keeping only some would still mean fitting again, so past the budget keep the first.
        if lanes[0] == 0 or size * self._runner.chunks <= budget * jax.process_count():
            self._kept[lanes[0]] = nuisances
        return nuisances, status
