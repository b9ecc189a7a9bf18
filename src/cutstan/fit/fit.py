"""CutFit: the draws of a cut posterior, with an interface that follows CmdStanPy's."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cutstan._util.files import PathLike
from cutstan.errors import CutstanError, DiagnosticsWarning, suggest_name
from cutstan.execution.results import SAMPLER_STATISTICS, Failure, RunResult
from cutstan.fit import summary
from cutstan.fit.indexing import (
    INDEX_COLUMNS,
    Names,
    build_row_index,
    get_variable,
    list_names,
    read_columns,
    select_columns,
    split_chains,
)
from cutstan.metadata import ModelMetadata

if TYPE_CHECKING:
    import pandas as pd


class CutFit:
    """The draws, ordered by chain, and their diagnostics.

    `vars` is the name of a variable or of one element, or a list of such names. Auxiliary copies are omitted unless
    `vars` names them or `inc_copies` is set. Only the requested columns are read from a stored run.
    """

    def __init__(self, run: RunResult, metadata: ModelMetadata) -> None:
        self.run, self.metadata = run, metadata

    @property
    def chains(self) -> int:
        return len(self.run.settings.chain_lengths)

    @property
    def num_draws(self) -> int:
        """The total over all chains."""
        return self.run.table.shape[0]

    @property
    def seed(self) -> int:
        return self.run.settings.seed

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(select_columns(self.metadata)[0])

    @property
    def failures(self) -> list[Failure]:
        return self.run.failures

    @property
    def passed(self) -> bool:
        """Whether every module passed its diagnostics."""
        return not self.failures

    def warn_if_failed(self) -> None:
        if not self.passed:
            warnings.warn(summary.format_status(self.run), DiagnosticsWarning, stacklevel=3)

    def draws(
        self, vars: Names = None, *, concat_chains: bool = False, inc_copies: bool = False
    ) -> NDArray[np.float64]:
        """An array of (draws, chains, columns), or of (draws, columns) with `concat_chains`."""
        values = self.run.table.read(select_columns(self.metadata, vars, inc_copies)[1])
        return values if concat_chains else split_chains(self.run, values).swapaxes(0, 1)

    def draws_pd(self, vars: Names = None, *, inc_copies: bool = False) -> "pd.DataFrame":
        """A row per draw. Without `vars`, the first columns are `chain__`, `iter__` and `draw__`."""
        import pandas as pd

        names = list_names(self.metadata, vars, inc_copies)
        labels, columns = select_columns(self.metadata, [name for name in names if name not in INDEX_COLUMNS])
        frame = pd.DataFrame(self.run.table.read(columns), columns=labels, copy=False)
        for name, values in reversed(build_row_index(self.run).items()):
            if vars is None or name in names:
                frame.insert(0, name, values)
        frame.attrs["diagnostics_passed"] = self.passed
        return frame

    def stan_variable(self, var: str) -> NDArray[Any]:
        """The draws of one variable, as (draws, its own dimensions)."""
        variable = get_variable(self.metadata, var)
        values = read_columns(self.run, variable)
        if not variable.component_labels:
            return values.reshape(self.num_draws, *variable.shape, order="F")
        from stanio import parse_header

        from cutstan.fit.csv import to_stan_label

        (layout,) = parse_header(",".join(map(to_stan_label, variable.component_labels))).values()
        return np.asarray(layout.extract_reshape(values))

    def stan_variables(self, *, inc_copies: bool = False) -> dict[str, NDArray[Any]]:
        return {name: self.stan_variable(name) for name in list_names(self.metadata, None, inc_copies)}

    def method_variables(self, module: str | None = None) -> dict[str, NDArray[np.float64]]:
        """NUTS's statistics for a parent module, by default the first, each as (draws, chains)."""
        statistics_by_parent = self.run.statistics
        name = next(iter(statistics_by_parent), "") if module is None else module
        if name not in statistics_by_parent:
            raise CutstanError(
                "Only modules fitted as parents have statistics.", hint=suggest_name(name, statistics_by_parent)
            )
        return dict(zip(SAMPLER_STATISTICS, split_chains(self.run, statistics_by_parent[name].read()).T, strict=True))

    def summary(
        self, vars: Names = None, percentiles: Sequence[float] = (5, 50, 95), *, inc_copies: bool = False
    ) -> "pd.DataFrame":
        """A row per scalar: mean, MCSE, sd, quantiles, ESS, R-hat and the module that inferred it."""
        import pandas as pd

        labels, columns = select_columns(self.metadata, vars, inc_copies)
        return pd.DataFrame(summary.compute_statistics(self.run, self.metadata, columns, percentiles), index=labels)

    def diagnose(self) -> str:
        """Formats each module's diagnostics, then the overall status with a hint for each failure."""
        return _MultilineText(f"{summary.format_diagnostics(self.run)}\n\n{summary.format_status(self.run)}")

    def diagnostics(self, by_stage: bool = False) -> "pd.DataFrame":
        """A row per module, or with `by_stage` per step of an `each` module."""
        import pandas as pd

        rows = self.run.summarize_modules()
        if by_stage:
            rows = {
                stage: {"passed": not report["failures"]}
                | {key: value for key, value in report.items() if key not in ("stage", "failures", "audits")}
                for stage, report in self.run.reports.items()
            }
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="stage" if by_stage else "module"))

    def save_csvfiles(self, dir: PathLike | None = None) -> list[str]:
        """Writes a Stan CSV file per chain, for CmdStanPy and `stansummary`, and returns their paths."""
        from cutstan.fit.csv import write_stan_csv

        return write_stan_csv(self.run, self.metadata, dir or ".")

    def to_arviz(
        self,
        *,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        log_likelihood: Names = None,
        posterior_predictive: Names = None,
        inc_copies: bool = False,
    ) -> Any:
        """Converts to ArviZ data, with sample statistics and observed data. `log_likelihood` defaults to `log_lik`."""
        from cutstan.fit.arviz import to_arviz

        if log_likelihood is None and "log_lik" in self.metadata.variables_by_name:
            log_likelihood = "log_lik"
        groups = {
            "log_likelihood": list_names(self.metadata, log_likelihood or ()),
            "posterior_predictive": list_names(self.metadata, posterior_predictive or ()),
        }
        grouped_names = {name for names in groups.values() for name in names}
        groups["posterior"] = [
            name for name in list_names(self.metadata, None, inc_copies) if name not in grouped_names
        ]
        return to_arviz(self.run, self.metadata, groups, coords or {}, dims or {})

    def __getattr__(self, name: str) -> NDArray[Any]:
        """`fit.theta` is `fit.stan_variable("theta")`."""
        if name.startswith("_") or "metadata" not in self.__dict__ or name not in self.metadata.variables_by_name:
            raise AttributeError(f"The fit has no attribute or variable {name!r}")
        return self.stan_variable(name)

    def __repr__(self) -> str:
        return f"{summary.format_heading(self.run, self.metadata)}\n{summary.format_status(self.run)}"

    def _repr_html_(self) -> str:
        from cutstan.fit.html import render_fit

        return render_fit(self.run, self.metadata)


class _MultilineText(str):
    """A string whose repr is unescaped, so that an interactive prompt displays its line breaks."""

    __repr__ = str.__str__
