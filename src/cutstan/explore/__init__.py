"""Enumeration, comparison and predictive selection of cuts, and influence sweeps."""

from cutstan.explore.candidates import Candidate, cuts
from cutstan.explore.comparison import Comparison, compare
from cutstan.explore.influence import Sweep, sweep
from cutstan.explore.selection import Selection, search, select

__all__ = ["Candidate", "Comparison", "Selection", "Sweep", "compare", "cuts", "search", "select", "sweep"]
