"""Tests whether two factorisations of one DAG are the same distribution.

Different orders and decisions often give the same posterior with different formulae: merging independent modules, an
unused copy, or re-inferring a hyperparameter given the same child. So each density term gets a random Gaussian form,
and the fingerprint is the cumulant generating function of the reported parameters at a random point. The arithmetic is
exact, modulo a prime: equal posteriors always have equal fingerprints, and posteriors that differ in this model collide
with a probability of about the number of nodes divided by 2^61.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from random import Random

from cutstan.graph.factors import Factor, Factorisation
from cutstan.graph.structure import Structure

_PRIME = 2**61 - 1
_CONSTANT_COORDINATE = "\0"  # not a valid node name; gives a quadratic form its linear part


class Fingerprint:
    """Maps a factorisation without influence, of any partition of the structure's data, to an integer."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        rng = Random(0)
        self._get_coefficient = cache(lambda *_: rng.randrange(1, _PRIME))
        self._get_conditional = lru_cache(maxsize=4096)(self._compute_conditional)

    def __call__(self, factorisation: Factorisation) -> int:
        total = 0
        version_weights: dict[tuple[str, str], int] = defaultdict(int)
        for node, producer in factorisation.reporting_factors.items():
            version_weights[node, producer] = self._get_coefficient("point", node)
        # Integrate out the factors from last to first. Each passes weight on to the versions that it conditions on.
        for factor in reversed(factorisation.factors):
            weights = [version_weights[node, factor.name] for node in factor.infers]
            covariance, coupling = self._get_conditional(
                factor.infers, _get_density_nodes(factorisation.structure, factor)
            )
            weighted_covariance = [sum(map(int.__mul__, row, weights)) % _PRIME for row in covariance]
            total += sum(map(int.__mul__, weighted_covariance, weights))
            for node, column in coupling.items():
                cross_term = sum(map(int.__mul__, weighted_covariance, column)) % _PRIME
                if node == _CONSTANT_COORDINATE:
                    total -= 2 * cross_term
                else:
                    version_weights[node, factor.given[node]] -= cross_term
        return total % _PRIME

    def _compute_conditional(
        self, free_nodes: tuple[str, ...], terms: frozenset[str]
    ) -> tuple[list[list[int]], dict[str, list[int]]]:
        """Returns the covariance of `free_nodes`, and their precision matrix entries for every other coordinate."""
        columns: dict[str, list[int]] = defaultdict(lambda: [0] * len(free_nodes))
        row_indices = {node: row for row, node in enumerate(free_nodes)}
        for term in terms:
            for residual in self._generate_residuals(term):
                for node in residual.keys() & row_indices.keys():
                    for other_node, coefficient in residual.items():
                        columns[other_node][row_indices[node]] += residual[node] * coefficient
        return _invert_matrix([columns.pop(node) for node in free_nodes]), dict(columns)

    def _generate_residuals(self, term: str) -> Iterator[dict[str, int]]:
        """Yields the linear forms whose squares sum to the negative log density of the node `term`.

        A parameter has one form. A data node has one per coordinate that it reads.
        """
        observer = self._structure.observer
        scope = [
            _CONSTANT_COORDINATE,
            *(node for node in (term, *self._structure.parents[term]) if node not in observer),
        ]
        for row in range(len(scope) if term in observer else 1):
            yield {node: self._get_coefficient(term, row, node) for node in scope}


def _get_density_nodes(structure: Structure, factor: Factor) -> frozenset[str]:
    return frozenset((*factor.infers, *factor.informing, *structure.observes.get(factor.name, ())))


def _invert_matrix(matrix: list[list[int]]) -> list[list[int]]:
    """Inverts `matrix` modulo _PRIME by Gauss-Jordan elimination. Random entries make pivoting unnecessary."""
    size = len(matrix)
    rows = [[value % _PRIME for value in row] + [int(i == j) for j in range(size)] for i, row in enumerate(matrix)]
    for i in range(size):
        scale = pow(rows[i][i], -1, _PRIME)
        pivot_row = rows[i] = [value * scale % _PRIME for value in rows[i]]
        for j, row in enumerate(rows):
            if j != i and row[i]:
                rows[j] = [
                    (value - row[i] * pivot_value) % _PRIME for value, pivot_value in zip(row, pivot_row, strict=True)
                ]
    return [row[size:] for row in rows]
