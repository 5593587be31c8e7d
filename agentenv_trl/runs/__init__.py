"""What is stored of runs and evaluations: traces, summaries, identity, and migrations of older formats."""
