"""Speed, memory and endurance. Run them all with `python -m benchmarks`."""
