"""The benchmarks' items and metrics, a file each."""
