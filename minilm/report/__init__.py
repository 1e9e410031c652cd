"""What can be said of runs from their folders alone: plots, a page, baselines."""
