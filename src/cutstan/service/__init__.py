"""The HTTP service. This module has no imports, because every worker process loads it."""
