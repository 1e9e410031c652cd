from minilm.optim.muon import Muon
from minilm.optim.recipe import default_optimizers
from minilm.optim.schedule import Schedule

__all__ = ["Muon", "Schedule", "default_optimizers"]
