"""Assigns density terms and parameters to modules."""
