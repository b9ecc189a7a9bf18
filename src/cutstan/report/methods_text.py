"""Generates a paragraph that describes one run, for the methods section of a paper."""

from collections.abc import Iterator

from cutstan.fit.fit import CutFit
from cutstan.fit.summary import join_with_and

_REFERENCES = {
    "Plummer 2015": "Plummer, M. (2015). Cuts in Bayesian graphical models. Statistics and Computing 25, 37–43.",
    "Liu and Goudie 2025": (
        "Liu, Y. and Goudie, R. J. B. (2025). A general framework for cutting feedback within modularized Bayesian "
        "inference. Journal of the Royal Statistical Society, Series B 87, 1171–1199. arXiv:2211.03274."
    ),
    "Carmona and Nicholls 2020": (
        "Carmona, C. U. and Nicholls, G. K. (2020). Semi-modular inference: enhanced learning in multi-modular models "
        "by tempering the influence of components. arXiv:2003.06804."
    ),
}


def write_methods_text(fit: CutFit) -> tuple[str, list[str]]:
    """Returns the methods paragraph and the references that it cites."""
    paragraph = " ".join(_generate_sentences(fit))
    return paragraph, [reference for citation, reference in _REFERENCES.items() if citation in paragraph]


def _generate_sentences(fit: CutFit) -> Iterator[str]:
    cut, settings, modules = fit.metadata.cut, fit.run.settings, fit.run.summarize_modules()

    def list_modules(kind: str) -> list[str]:
        return [name for name, row in modules.items() if kind in row["kind"]]

    module_descriptions = (
        f"{module.name} ({', '.join(module.observes)}{f', for each {module.each}' if module.each else ''})"
        for module in cut.modules
    )
    yield (
        "We sampled a cut posterior (Plummer 2015), with the modules and their order derived from the joint Stan "
        f"program (Liu and Goudie 2025). The data were divided, most trusted first, into "
        f"{join_with_and(module_descriptions)}."
    )
    if tempered_modules := [
        f"{module.name} at the power {module.influence:g}" for module in cut.modules if module.influence
    ]:
        yield (
            f"Earlier modules were informed by the likelihood of {join_with_and(tempered_modules)} "
            "(semi-modular inference, Carmona and Nicholls 2020)."
        )
    if cut.prior_only:
        yield f"No data updated {join_with_and(cut.prior_only)}."
    for name, decision in cut.decisions.items():
        if len(decision.inferred_in) > 1:
            producers = join_with_and(decision.inferred_in)
            yield f"{producers} each inferred a version of {name}; we report that of {decision.keep}."
        else:
            yield f"The parameter {name} was inferred by {decision.keep}."
    if external_modules := list_modules("supplied"):
        yield f"The draws of {join_with_and(external_modules)} came from an earlier analysis."
    if parents := list_modules("parent"):
        names = (f"the first step of {name}" if name in list_modules("child") else name for name in parents)
        yield f"We fitted {join_with_and(names)} by Hamiltonian Monte Carlo."
    child_reports = [report for report in fit.run.reports.values() if report["kind"] == "child" and report["dimension"]]
    if exact_modules := dict.fromkeys(
        report["module"] for report in child_reports if report["method"].startswith("exact")
    ):
        modules_text = join_with_and(exact_modules)
        yield f"For each upstream draw, we drew directly from the conditional posterior of {modules_text}."
    bias_reports = [report for report in child_reports if report.get("audits")]
    for method_text, is_rejection in (("rejection sampling", True), ("an inner chain of its own", False)):
        if module_names := dict.fromkeys(
            report["module"] for report in bias_reports if ("proposals" in report) == is_rejection
        ):
            modules_text = join_with_and(module_names)
            yield f"For each upstream draw, we sampled the conditional posterior of {modules_text} by {method_text}."
    if bias_reports and fit.passed:
        bias_bound = max(0.01, *(report.get("bias_bound") or 0 for report in bias_reports))
        yield f"The estimated bias of those draws was at most {bias_bound:.2g} Monte Carlo standard errors."
    child_draws_text = f", {settings.child_draws} for each upstream draw" if settings.child_draws > 1 else ""
    chains_text = f"{fit.chains} chain{'s' * (fit.chains > 1)}"
    yield f"We kept {settings.draws:,} draws{child_draws_text}, in {chains_text} (seed {fit.seed})."
    if not fit.passed:
        yield f"The diagnostics failed for {join_with_and(dict.fromkeys(failure.module for failure in fit.failures))}."
    reports = fit.run.reports.values()
    if cmdstan_modules := dict.fromkeys(report["module"] for report in reports if report.get("engine") == "cmdstan"):
        yield f"CmdStan compiled the programs for {join_with_and(cmdstan_modules)}."
    yield f"The software was {join_with_and(f'{name} {version}' for name, version in fit.metadata.versions.items())}."
