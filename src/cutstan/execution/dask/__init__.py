"""Runs tasks on a Dask cluster. Its workers need cutstan installed, and no shared disk."""

from cutstan.execution.dask.client import DaskExecutor

__all__ = ["DaskExecutor"]
