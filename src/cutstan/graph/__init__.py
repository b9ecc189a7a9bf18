"""Modules, their order and the cut distribution of a DAG, independent of Stan. `dag` is the networkx interface."""

from cutstan.graph.factorize import factorise
from cutstan.graph.factors import Factor, Factorisation
from cutstan.graph.order import Edge
from cutstan.graph.structure import Structure

__all__ = ["Edge", "Factor", "Factorisation", "Structure", "factorise"]
