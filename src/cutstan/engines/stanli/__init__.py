"""The stanli engine: Stan in process, with no compiler."""
