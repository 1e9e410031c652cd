from minilm.config.model import ModelConfig
from minilm.config.settings import Config

__all__ = ["Config", "ModelConfig"]
