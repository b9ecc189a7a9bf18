"""Writes plots and the HTML report to files."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cutstan._util.files import PathLike, create_directory, write_output
from cutstan.fit.fit import CutFit
from cutstan.report.figures import render_image
from cutstan.report.html import DOCTYPE, create_figures, render_report
from cutstan.storage.output_guard import INPUT_SUFFIXES, PROGRAM_SUFFIXES, OutputGuard


def save_plots(subject: Any, directory: PathLike, format: str = "png") -> list[Path]:
    """Saves every plot of a plan, a fit, a comparison or an influence sweep."""
    figures = {Path(directory, f"{name}.{format}"): figure for name, figure in create_figures(subject).items()}
    _create_guard([subject]).check_files(figures, INPUT_SUFFIXES)
    for path, figure in figures.items():
        create_directory(directory)
        write_output(path, render_image(figure, format))
    return list(figures)


def write_report(fit: CutFit, path: PathLike, *findings: Any) -> None:
    """Writes a self-contained HTML report on `fit` and on `findings`, its comparisons, sweeps and selections."""
    _create_guard([fit, *findings]).check_file(path, PROGRAM_SUFFIXES if _is_report(path) else INPUT_SUFFIXES)
    write_output(path, render_report(fit, findings).encode())


def check_plot_paths(guard: OutputGuard, directory: PathLike, names: Iterable[str], format: str = "png") -> None:
    """Validates the output paths of the plots in `names`, so that a command can fail before it samples."""
    guard.check_files((Path(directory, f"{name}.{format}") for name in names), INPUT_SUFFIXES)


def _create_guard(subjects: Iterable[Any]) -> OutputGuard:
    """Protects the inputs of every fit among `subjects`, which may be fits, mappings of fits or exploration results."""
    fits: list[CutFit] = []
    for subject in subjects:
        fits_by_name = {"": subject} if isinstance(subject, CutFit) else getattr(subject, "fits", subject)
        fits += fits_by_name.values() if isinstance(fits_by_name, Mapping) else []
    return OutputGuard({path for fit in fits for path in fit.metadata.input_paths})


def _is_report(path: PathLike) -> bool:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(len(DOCTYPE)) == DOCTYPE.encode()
    return False
