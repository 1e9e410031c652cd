"""The same as `minilm grpo`, from a checkout that need not be installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from minilm.cli import main

    sys.exit(main(["grpo", *sys.argv[1:]]))
