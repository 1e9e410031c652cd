"""Muon, which parameters get which optimizer, and the schedule of the learning rate."""
