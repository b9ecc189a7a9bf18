"""One factor of a cut distribution (Liu and Goudie, Rules 3 and 4)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Factor:
    """p(infers, auxiliary | given, data). A `prior` factor draws `prior_only` nodes, and `rest` what no data inform."""

    name: str  # the module name; for other roles, a unique name that no module has
    role: Literal["module", "prior", "rest"]
    infers: tuple[str, ...]  # the nodes of which this factor produces a version
    copies: frozenset[str]  # those of `infers` whose version is not the one reported
    auxiliary: tuple[str, ...]  # later modules' nodes, sampled because of `influence` and then discarded
    given: Mapping[str, str]  # node -> the factor whose version it conditions on
    informing: tuple[str, ...]  # given nodes whose density is included, because it reads a re-inferred node
    powers: Mapping[str, float]  # module -> exponent of its likelihood; this module is first, with exponent 1
    covariates: tuple[str, ...]  # other modules' data that it reads
