"""Modes, funnels, tails and transforms of a posterior."""
