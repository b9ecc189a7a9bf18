"""What an expert writes today to sample a cut posterior. Each module has `run(job) -> ToolOutput`."""
