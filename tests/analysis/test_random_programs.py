"""Compares random linear-Gaussian DAGs, written as Stan programs in mixed idioms, with their closed-form cuts."""

import random

import networkx as nx
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.exact import assert_cut_is, compute_exact_cut

HYPOTHESIS_SETTINGS = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def make_sparse_weights(rng, row_count, column_count, density):
    return np.array(
        [
            [rng.choice([-0.8, 0.5, 1.2]) * (rng.random() < density) for _ in range(column_count)]
            for _ in range(row_count)
        ]
    )


def format_linear_predictor(row, names):
    return " + ".join(["0", *(f"({weight}) * {name}" for weight, name in zip(row, names, strict=True) if weight)])


def make_density_statement(rng, variate, mean):
    return rng.choice(
        [
            f"{variate} ~ normal({mean}, 1);",
            f"target += normal_lupdf({variate} | {mean}, 1);",
            f"lp += normal_lpdf({variate} | {mean}, 1);",
            f"m = {mean}; {variate} ~ normal(m, 1);",
            f"add_lp({variate}, {mean});",
            f"{variate} ~ unit({mean});",
            f"if (yes) {variate} ~ normal({mean}, 1); else {variate} ~ normal(sum(p), 1);",
        ]
    )


def make_vector_density(rng, variate, matrix, rows, names):
    """Returns statements for the densities of all elements of `variate`, whose means are `matrix * p`."""
    row_count = len(rows)
    return rng.choice(
        [
            f"{variate} ~ normal({matrix} * p, 1);",
            f"for (i in 1:{row_count}) {variate}[i] ~ normal({matrix}[i] * p, 1);",
            f"for (i in 1:{row_count}) {{ m = 0; for (j in 1:P) m += {matrix}[i, j] * p[j]; "
            f"lp += normal_lpdf({variate}[i] | m, 1); }}",
            " ".join(
                make_density_statement(rng, f"{variate}[{i}]", format_linear_predictor(row, names))
                for i, row in enumerate(rows, 1)
            ),
        ]
    )


def make_random_model(rng):
    parameter_count, observation_count, module_count = rng.randint(2, 7), rng.randint(3, 8), rng.randint(2, 3)
    prior_weights, design = (
        np.tril(make_sparse_weights(rng, parameter_count, parameter_count, 0.3), -1),
        make_sparse_weights(rng, observation_count, parameter_count, 0.3),
    )
    source = np.array(
        [*range(module_count), *(rng.randrange(module_count) for _ in range(observation_count - module_count))]
    )
    is_vector = rng.random() < 0.6
    labels = [f"p[{i}]" if is_vector else f"p{i}" for i in range(1, parameter_count + 1)]
    statements = [
        make_vector_density(rng, "p", "B", prior_weights, labels),
        make_vector_density(rng, "y", "X", design, labels),
    ]
    rng.shuffle(statements)
    code = f"""functions {{ void add_lp(real v, real mean) {{ v ~ normal(mean, 1); }}
      real unit_lpdf(real v, real mean) {{ return -0.5 * square(v - mean); }} }}
    data {{ int P; int N; matrix[P, P] B; matrix[N, P] X; vector[N] y; array[N] int source; int yes; }}
    parameters {{ {"vector[P] p;" if is_vector else " ".join(f"real {label};" for label in labels)} }}
    model {{ real lp = 0; real m; {"" if is_vector else f"vector[P] p = [{', '.join(labels)}]';"}
      {" ".join(statements)} target += lp; }}"""
    y = np.array([rng.uniform(-3, 3) for _ in range(observation_count)])
    return (
        code,
        {
            "P": parameter_count,
            "N": observation_count,
            "B": prior_weights,
            "X": design,
            "y": y,
            "source": source,
            "yes": 1,
        },
        labels,
    )


def compute_closed_form_cut(data, labels, groups):
    """Applies Liu and Goudie's Rules 1 and 4 directly."""
    dag, modules, inferred = nx.DiGraph(data["B"].T), [], set()
    for rows in (np.isin(data["source"], group) for group in groups):
        direct_parents = set(np.flatnonzero(data["X"][rows].any(axis=0)))
        module_parameters = direct_parents.union(*(nx.ancestors(dag, node) for node in direct_parents)) - inferred
        modules.append(([labels[node] for node in module_parameters], data["X"][rows], 1, data["y"][rows]))
        inferred |= module_parameters
    modules.append(([label for node, label in enumerate(labels) if node not in inferred], [], 1, []))
    loadings = np.linalg.inv(np.eye(len(labels)) - data["B"])
    return compute_exact_cut(labels, np.zeros(len(labels)), loadings @ loadings.T, modules)


@HYPOTHESIS_SETTINGS
@given(st.integers(0, 10**9))
def test_cut_matches_the_closed_form_in_any_module_order(seed):
    code, data, labels = make_random_model(rng := random.Random(seed))
    order = rng.sample(range(data["source"].max() + 1), data["source"].max() + 1)
    cut = {f"m{module_index}": [f"y[source == {module_index}]"] for module_index in order}
    assert_cut_is(
        code, cut, data, labels, compute_closed_form_cut(data, labels, [[module_index] for module_index in order])
    )


@settings(HYPOTHESIS_SETTINGS, max_examples=25)
@given(st.integers(0, 10**9))
def test_each_module_steps_match_explicitly_declared_modules(seed):
    code, data, labels = make_random_model(random.Random(seed))
    cut = {"module": [{"name": "m", "each": "k in 0:max(source)", "observes": ["y[source == k]"]}]}
    assert_cut_is(
        code,
        cut,
        data,
        labels,
        compute_closed_form_cut(data, labels, [[module_index] for module_index in range(data["source"].max() + 1)]),
    )


@settings(HYPOTHESIS_SETTINGS, max_examples=25)
@given(st.integers(0, 10**9))
def test_one_module_or_full_influence_gives_the_full_posterior(seed):
    code, data, labels = make_random_model(random.Random(seed))
    module_indices = range(data["source"].max() + 1)
    full_posterior = compute_closed_form_cut(data, labels, [list(module_indices)])
    assert_cut_is(code, {"all": ["y"]}, data, labels, full_posterior)
    modules = [
        {"name": f"m{module_index}", "observes": [f"y[source == {module_index}]"], "influence": 1}
        for module_index in module_indices
    ]
    assert_cut_is(code, {"module": modules}, data, labels, full_posterior)
