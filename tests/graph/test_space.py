"""Tests counting, enumerating and searching the space of belief updates."""

from collections import Counter
from itertools import islice, product
from math import exp

import networkx as nx
import numpy as np
import pytest
from hypothesis import assume, given, settings
from support.gaussian_dag import GaussianDag, flatten_moments, get_data_nodes, partitioned_dags

from cutstan.errors import CutstanError
from cutstan.graph.dag import modules, updates
from cutstan.graph.decisions import count_decisions, unrank_decision
from cutstan.graph.mcmc import walk


def make_star_dag(module_count, shared_count=1):
    """Builds a DAG and partition in which all modules share `shared_count` parameters and each has a private one."""
    dag = nx.DiGraph([(f"own{i}", f"y{i}") for i in range(module_count)])
    dag.add_edges_from((f"t{k}", f"y{i}") for k in range(shared_count) for i in range(module_count))
    return dag, {f"m{i}": [f"y{i}"] for i in range(module_count)}


def enumerate_decisions(containing_modules):
    """Yields (kept module, {module: the module whose version it uses}). A module that infers one maps to itself."""
    for sources in product(*(containing_modules[: i + 1] for i in range(len(containing_modules)))):
        version_sources = dict(zip(containing_modules, sources, strict=True))
        if all(version_sources[source] == source for source in sources):
            yield from ((keep, version_sources) for keep in sorted(set(sources)))


def enumerate_posteriors(dag, partition, model, merge):
    """Yields the moments and prior probability of every ordered partition and decision set, by brute force."""
    module_count = len(partition)
    assignments = [
        candidate
        for candidate in product(range(module_count), repeat=module_count)
        if len(set(candidate)) == (max(candidate) + 1 if merge else module_count)
    ]
    for assignment in assignments:
        blocks = {str(block_index): [] for block_index in range(max(assignment) + 1)}
        for block_index, data in zip(assignment, partition.values(), strict=True):
            blocks[str(block_index)] += data
        subgraphs = modules(dag, blocks)
        containing_modules = {node: [name for name in blocks if node in subgraphs[name]] for node in model.parameters}
        uninformed_nodes = [node for node in model.parameters if not containing_modules[node]]
        decided_nodes = [node for node in model.parameters if containing_modules[node]]
        decision_sets = list(product(*(enumerate_decisions(containing_modules[node]) for node in decided_nodes)))
        for decision_set in decision_sets:
            reporting_factors = {node: keep for node, (keep, _) in zip(decided_nodes, decision_set, strict=True)}
            steps = []
            for name, data in blocks.items():
                producers = {
                    node: version_sources[name]
                    for node, (_, version_sources) in zip(decided_nodes, decision_set, strict=True)
                    if name in version_sources
                }
                given_versions = {node: producer for node, producer in producers.items() if producer != name}
                if free_nodes := [node for node in producers if node not in given_versions]:
                    steps.append((name, free_nodes, dict.fromkeys([*producers, *data], 1.0), given_versions))
            if uninformed_nodes:
                steps.append(("rest", uninformed_nodes, dict.fromkeys(uninformed_nodes, 1.0), reporting_factors))
            yield (
                flatten_moments(
                    model.compute_moments(steps, reporting_factors | dict.fromkeys(uninformed_nodes, "rest"))
                ),
                1 / len(assignments) / len(decision_sets),
            )


def find_matching_rows(moment_table, row):
    return np.flatnonzero(np.abs(moment_table - row).max(axis=1) < 1e-9 * (1 + np.abs(row).max()))


@pytest.mark.parametrize(("module_count", "expected_count"), [(1, 1), (2, 3), (3, 10), (4, 37), (5, 151)])
def test_decisions_on_one_parameter_are_counted_and_each_has_a_rank(module_count, expected_count):
    containing_modules = tuple("abcde"[:module_count])
    assert count_decisions(module_count) == len(list(enumerate_decisions(containing_modules))) == expected_count
    assert len({repr(unrank_decision(containing_modules, rank)) for rank in range(expected_count)}) == expected_count
    assert unrank_decision(containing_modules, 0).inferred_in == ("a",)


@pytest.mark.parametrize("shared_count", [1, 2, 3, 4])
def test_two_modules_sharing_k_parameters(shared_count):
    assert len(list(updates(*make_star_dag(2, shared_count), merge=False))) == 2 * 3**shared_count - 2**shared_count
    assert len(list(updates(*make_star_dag(2, shared_count)))) == 2 * 3**shared_count - 2**shared_count + 1
    assert updates(*make_star_dag(2, shared_count), merge=False).count() == 2 * 3**shared_count


@pytest.mark.parametrize("merge", [True, False])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(case=partitioned_dags(max_parameters=4, max_modules=3))
def test_each_distinct_posterior_is_listed_once(case, merge):
    dag, partition = case
    space, model = updates(dag, partition, merge=merge), GaussianDag.make_random(dag, get_data_nodes(partition))
    assume(space.count() < 400)
    listed_moments = np.array([flatten_moments(model.compute_cut_moments(update.factorisation)) for update in space])
    matches = [
        find_matching_rows(listed_moments, moments) for moments, _ in enumerate_posteriors(dag, partition, model, merge)
    ]
    assert all(len(matching_rows) == 1 for matching_rows in matches)
    assert len({matching_rows[0] for matching_rows in matches}) == len(listed_moments) <= space.count()


def test_large_space_iterates_lazily_and_listing_it_raises():
    space = updates(*make_star_dag(30, shared_count=2))
    first_update, second_update = islice(space, 2)
    assert (list(first_update.modules), first_update.decisions) == ([f"m{i}" for i in range(30)], {})
    assert second_update.formula() != first_update.formula()
    with pytest.raises(CutstanError, match="too many to list"):
        space.listed(1000)
    with pytest.raises(CutstanError, match="more than 4 distinct"):
        updates(*make_star_dag(2)).listed(4)


def test_modules_that_share_nothing_have_one_posterior():
    assert updates(*make_star_dag(40, shared_count=0)).count() == 1


def test_prior_only_parameters_are_not_decided():
    assert len(list(updates(*make_star_dag(2, shared_count=2), prior_only=["t0"], merge=False))) == 4


@pytest.mark.parametrize("merge", [True, False])
def test_walk_visit_frequencies_match_the_target_distribution(merge):
    dag, partition = make_star_dag(3)
    dag.add_edge("own0", "y1")
    space, model = updates(dag, partition, merge=merge), GaussianDag.make_random(dag, get_data_nodes(partition))
    all_updates = list(space)
    moment_table = np.array(
        [flatten_moments(model.compute_cut_moments(update.factorisation)) for update in all_updates]
    )
    update_indices = {space.compute_fingerprint(update.factorisation): i for i, update in enumerate(all_updates)}
    scores = np.random.default_rng(0).normal(size=len(all_updates))
    target = np.zeros(len(all_updates))
    for moments, prior in enumerate_posteriors(dag, partition, model, merge):
        [i] = find_matching_rows(moment_table, moments)
        target[i] += prior * exp(scores[i])
    target /= target.sum()
    call_counts = Counter()

    def score_update(update):
        call_counts[i := update_indices[space.compute_fingerprint(update.factorisation)]] += 1
        return scores[i]

    visits = np.array([update_indices[fingerprint] for fingerprint, _ in islice(walk(space, score_update), 20_000)])
    batches = np.array([np.bincount(batch, minlength=len(all_updates)) / len(batch) for batch in np.split(visits, 50)])
    standard_error = np.maximum(batches.std(axis=0, ddof=1) / np.sqrt(50), np.sqrt(target / len(visits)))
    assert (np.abs(batches.mean(axis=0) - target) < 4.5 * standard_error).all()
    assert np.abs(batches.mean(axis=0) - target).sum() / 2 < 0.06
    assert set(call_counts.values()) == {1}
