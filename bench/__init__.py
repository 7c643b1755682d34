"""Benchmarks and validation. Each module with a `main` rewrites its tables in docs/."""
