"""`python -m bench.published_speed`: the estimate of a step's time beside that of published runs in bfloat16."""

from typing import NamedTuple

from minilm import Config
from minilm.config.hardware import TARGETS
from minilm.config.spec import resolve
from minilm.simulate.estimates import step_seconds


class Run(NamedTuple):
    name: str
    target: str
    devices: int
    flags: str
    tokens_per_s: float  # of one device


def _plain(layers: int, dim: int, heads: int, vocabulary: int, tied: bool) -> str:
    """An MLP of two matrices at four times the width has the work of our three at 8/3."""
    shape = f"--n_layers {layers} --dim {dim} --n_heads {heads} --n_kv_heads {heads} --ffn_dim {dim * 8 // 3}"
    return f"{shape} --vocab_size {vocabulary} --tie_embeddings {tied} --max_seq_len 2048"


_8B = "--preset llama3-8b --parallel fsdp --recompute selective"
_70B = "--preset llama3-8b --n_layers 80 --dim 8192 --n_heads 64 --ffn_dim 28672 --parallel fsdp --recompute full"
_D20, _D32 = _plain(20, 1280, 10, 65536, tied=False), _plain(32, 2048, 16, 65536, tied=False)
_MPT_125M, _MPT_1B, _MPT_7B = (
    _plain(*shape, 50368, tied=True) + " --parallel fsdp" for shape in [(12, 768, 12), (24, 2048, 16), (32, 4096, 32)]
)
_TINYLLAMA = "--preset tinyllama-1b --parallel fsdp --batch_size 8 --global_batch_size 1024"
_LONG = "--max_seq_len 4096 --batch_size 16 --global_batch_size 256 --recompute full"

RUNS = [
    # pytorch/torchtitan, benchmarks/. Its H100s are a slower kind, with HBM2e and a limit of 500 W.
    Run("torchtitan, Llama 3 8B", "h100", 8, f"{_8B} --batch_size 2", 6667),
    Run("torchtitan, Llama 3 8B", "h100", 128, f"{_8B} --batch_size 2", 6514),
    Run("torchtitan, Llama 3 70B", "h100", 256, f"{_70B} --batch_size 16 --tp 8", 597.3),
    # Its docs/performance.md at 1ea476e9f.
    Run("torchtitan, Llama 3 8B", "a100-80", 64, _8B, 2973),
    Run("torchtitan, Llama 3 70B", "a100-80", 64, _70B, 331),
    # karpathy/nanochat: the log in its first discussion, and run1000.sh at fae3aca. Both give a step's seconds.
    Run("nanochat, d20", "h100", 8, f"{_D20} --batch_size 32", 2**16 / 0.487),
    Run("nanochat, d32", "h100", 8, f"{_D32} --batch_size 8 --global_batch_size 256", 2**16 / 1.572),
    # jzhang38/TinyLlama, its README.
    Run("TinyLlama", "a100-40", 16, _TINYLLAMA, 24_000),
    # mosaicml/llm-foundry, scripts/train/benchmarking/README.md.
    Run("MPT 125M", "a100-80", 8, f"{_MPT_125M} --batch_size 32 --global_batch_size 512", 141_737),
    Run("MPT 1B", "h100", 8, f"{_MPT_1B} --batch_size 14", 45_455),
    Run("MPT 7B", "h100", 8, f"{_MPT_7B} --batch_size 6", 10_643),
    Run("MPT 7B at 4,096 tokens", "h100", 8, f"{_MPT_7B} {_LONG}", 8611),
]


def error(run: Run) -> float:
    """Positive where the estimate is too long."""
    spec = resolve(Config.from_args([*run.flags.split(), "--dtype", "bfloat16"]), run.devices)
    return step_seconds(spec, TARGETS[run.target]) * run.tokens_per_s * run.devices / spec.tokens_per_step - 1


if __name__ == "__main__":
    for each in RUNS:
        print(f"{each.name:26}{each.devices:4} x {each.target:9}{error(each):+5.0%}")
