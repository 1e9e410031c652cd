"""`make gpu-values`: compare a compiled step, as a GPU would compute it, with the plain eager one."""

import argparse
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

TORCH, TRITON = "2.13.0", "3.7.1"  # the torch of constraints.txt, and the Triton that its CUDA build requires
HOME = Path(os.environ.get("VALUES_HOME", "~/.cache/minilm-values")).expanduser().absolute()


def install_triton() -> Path:
    """Return Triton's folder. It lies outside the environment, or PyTorch would find it in every other run too."""
    folder = HOME / f"triton-{TRITON}-{sys.implementation.cache_tag}"
    if not folder.exists():
        print(f"installing Triton {TRITON} in {HOME}: 0.7 GB, once", file=sys.stderr)
        HOME.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=HOME) as scratch:  # so that an install which is cut off is not taken for whole
            target = Path(scratch, "triton")
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", str(target)]
            subprocess.run([*pip, f"triton=={TRITON}"], check=True, stdout=sys.stderr)
            target.rename(folder)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser("make gpu-values ARGS=", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the cases with one of these in the name")
    words = parser.parse_args().words
    if sys.platform != "linux" or version("torch").partition("+")[0] != TORCH:
        parser.exit(2, f"this needs Linux and torch {TORCH}, whose Inductor it patches\n")

    with TemporaryDirectory() as cache:
        # Triton and PyTorch read all of this as they are imported.
        sys.path.insert(0, str(install_triton()))
        os.environ.update(TRITON_INTERPRET="1", TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
        from bench.values import cases, report

        chosen = [case for case in cases.CASES if not words or any(word in case.name for word in words)]
        if not chosen:
            parser.error(f"no case matches; there are {', '.join(case.name for case in cases.CASES)}")
        return 0 if report.run(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
