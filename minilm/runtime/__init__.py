from minilm.runtime.group import Runtime

__all__ = ["Runtime"]
