"""Cut posteriors from an unchanged joint Stan program."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cutstan._version import __version__ as __version__
from cutstan.errors import CutstanError, DiagnosticsWarning

if TYPE_CHECKING:
    from cutstan.cut import Cut, Decision, Module, read_cut
    from cutstan.fit.fit import CutFit
    from cutstan.fit.loading import load
    from cutstan.model import CutModel

__all__ = ["Cut", "CutFit", "CutModel", "CutstanError", "Decision", "DiagnosticsWarning", "Module", "load", "read_cut"]

# Each name is imported on first use, so that `cutstan --help` does not wait for NumPy.
_DEFINING_MODULES = {
    "Cut": "cut",
    "CutFit": "fit.fit",
    "CutModel": "model",
    "Decision": "cut",
    "Module": "cut",
    "load": "fit.loading",
    "read_cut": "cut",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'cutstan' has no attribute {name!r}")
    return getattr(import_module(f"cutstan.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
