"""A training script to copy and change: python scripts/train.py [CONFIG.yaml] [section.key=value ...]"""

import sys
from pathlib import Path

import numpy as np

import polytorch

QUICKSTART = Path(__file__).resolve().parents[1] / "configs" / "quickstart.yaml"


def main(arguments: list[str]) -> None:
    config = arguments.pop(0) if arguments and arguments[0].endswith((".yaml", ".yml")) else QUICKSTART
    result = polytorch.run(config, *arguments)
    print(result)

    # `result.model` is a torch module, and `polytorch.load(result.run)` brings the result back later.
    middle = (np.array(result.input_low) + result.input_high) / 2
    print(f"\nIn the middle of the data, at {middle}, the model predicts {result.predict([middle])[0]}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except polytorch.PolytorchError as error:
        sys.exit(f"error: {error}")
