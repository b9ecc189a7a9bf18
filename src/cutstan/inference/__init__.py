"""MCMC: runs the stages of a Plan."""
