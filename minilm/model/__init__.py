from minilm.model.attention import KVCache
from minilm.model.decoder import Decoder, initial_value
from minilm.model.kernels import Kernels, use_kernels
from minilm.model.loss import Losses

__all__ = ["Decoder", "KVCache", "Kernels", "Losses", "initial_value", "use_kernels"]
