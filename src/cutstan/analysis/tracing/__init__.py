"""The abstract interpreter that builds the data-flow graph."""
