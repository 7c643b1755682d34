import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxdr.core.folds import draw_split, line_up


def draw(strata, repeats, folds=5, seed=0, clusters=None):
    units = line_up(jnp.asarray(strata), int(max(strata)) + 1, clusters)
    return draw_split(jax.random.key(seed), units, jnp.asarray(repeats), folds)


@pytest.mark.parametrize(("n", "folds"), [(7, 2), (404, 4), (1001, 10)])
def test_folds_are_balanced_overall_and_in_every_stratum(n, folds):
    strata = np.random.default_rng(n).choice(3, n, p=[0.05, 0.25, 0.7])
    for ids in np.asarray(draw(strata, range(20), folds).folds):
        for rows in (strata >= 0, *(strata == k for k in range(3))):
            assert np.ptp(np.bincount(ids[rows], minlength=folds)) <= 1


def test_a_repeat_depends_on_the_seed_and_its_number_alone():
    strata = np.arange(404) % 2
    together = draw(strata, range(20)).folds
    np.testing.assert_array_equal(draw(strata, [17]).folds[0], together[17])
    with jax.enable_x64(True):
        np.testing.assert_array_equal(draw(strata, [17]).folds[0], together[17])
    other_seed = draw(strata, range(20), seed=1).folds
    agreement = (np.asarray(together)[:, None] == np.asarray(other_seed)).mean(-1)
    assert agreement.max() < 0.3


def test_every_pair_of_rows_shares_a_fold_as_often_as_chance_says():
    n, repeats = 60, 4000
    folds = np.asarray(draw(np.zeros(n, int), range(repeats)).folds)
    together = (folds[:, :, None] == folds[:, None]).sum(0)[np.triu_indices(n, 1)]
    chance = (n / 5 - 1) / (n - 1)
    scores = (together - repeats * chance) / np.sqrt(repeats * chance * (1 - chance))
    assert stats.kstest(scores, "norm").statistic < 0.05
    assert abs(scores).max() < 4.5


def test_outer_and_inner_folds_keep_clusters_whole():
    clusters = np.random.default_rng(0).integers(0, 40, 1000)
    split = draw(np.arange(40) % 2, range(3), 2, clusters=jnp.asarray(clusters))
    refined = split.refine(4)
    for ids in (*split.folds, *split.inner, *refined.folds, *refined.inner):
        assert len(set(zip(clusters, np.asarray(ids), strict=True))) == 40
    assert len(np.unique(refined.folds)) == 8
