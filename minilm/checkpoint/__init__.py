from minilm.checkpoint.saver import Saver
from minilm.checkpoint.shelf import Shelf

__all__ = ["Saver", "Shelf"]
