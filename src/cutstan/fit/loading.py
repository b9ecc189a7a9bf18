"""Opens a stored run as a fit."""

from cutstan._util.files import PathLike
from cutstan.fit.fit import CutFit
from cutstan.storage.reader import read_run


def load(directory: PathLike) -> CutFit:
    """Loads the fit stored in `directory` by `output_dir=` or `--output`. Also accepts a `revision-N` subdirectory."""
    return CutFit(*read_run(directory))
