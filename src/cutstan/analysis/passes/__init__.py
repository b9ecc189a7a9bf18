"""Syntax tree rewrites that precede tracing."""
