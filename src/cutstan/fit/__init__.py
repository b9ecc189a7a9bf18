"""A finished run, and its output formats."""
