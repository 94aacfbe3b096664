"""From cells to stored results: tuning, workers, resuming and progress."""
