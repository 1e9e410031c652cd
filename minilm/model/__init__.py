from minilm.model.attention import KVCache
from minilm.model.decoder import Decoder, Losses, initial_value

__all__ = ["Decoder", "KVCache", "Losses", "initial_value"]
