"""Samples a stage that has no upstream inputs."""
