"""Runs tasks on threads or Dask. Contains no MCMC."""
