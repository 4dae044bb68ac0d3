"""The search for good subsets, against least squares on every one of them."""

import itertools

import numpy as np
import pytest

from jid.fitting.search import best_subsets


def problem(seed, terms):
    random = np.random.default_rng(seed)
    G = random.normal(size=(40, terms)) + 2 * random.normal(size=(40, 1))
    b = G[:, [1, 4, 6]] @ [1.0, -1.5, 0.7] + 0.05 * random.normal(size=40)
    columns = np.column_stack([G, b])
    return columns / np.linalg.norm(columns, axis=0), random.uniform(0, 8, terms)


def ranked(columns, variance, penalties, size):
    def cost(subset):
        G, b = columns[:, subset], columns[:, -1]
        residual = b - G @ np.linalg.lstsq(G, b)[0]
        return residual @ residual / variance + penalties[list(subset)].sum()

    return sorted(itertools.combinations(range(len(penalties)), size), key=cost)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dependent", [False, True])
def test_a_small_dictionary_gives_the_cheapest_subsets_of_each_size(seed, dependent):
    columns, penalties = problem(seed, 8)
    if dependent:
        both = columns[:, 0] + columns[:, 2]
        columns[:, 3] = both / np.linalg.norm(both)
    expected = [ranked(columns, 1e-5, penalties, size)[:12] for size in range(1, 9)]
    assert list(best_subsets(columns, 1e-5, penalties)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_search_of_a_large_dictionary_finds_the_cheapest(seed):
    columns, penalties = problem(seed, 16)
    found = list(best_subsets(columns, 1e-5, penalties))
    assert [len(subsets[0]) for subsets in found] == list(range(1, 17))
    for size in (1, 2, 3, 4, 15):
        assert found[size - 1][0] == ranked(columns, 1e-5, penalties, size)[0]
    assert found[2][0] == (1, 4, 6)
