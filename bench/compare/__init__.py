"""The `bench/run` driver: benchmarks Ringleader and other libraries, and reports the speed ratios."""
