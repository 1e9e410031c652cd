from minilm.trainer.loop import Trainer

__all__ = ["Trainer"]
