"""Dividing a model among ranks. `parallelize.py` does it, and `model.py` has the object that the step calls."""
