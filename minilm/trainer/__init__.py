from minilm.trainer.job import Trainer

__all__ = ["Trainer"]
