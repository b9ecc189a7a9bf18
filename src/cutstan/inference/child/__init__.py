"""Samples a stage once per upstream draw."""
