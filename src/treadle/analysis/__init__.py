"""Plans, benchmarks, sweeps and comparisons of runs, and their pages."""
