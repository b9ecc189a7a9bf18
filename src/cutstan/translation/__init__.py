"""From a joint program, a cut and data to a verified Plan."""
