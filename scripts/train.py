"""A training script to copy and change: python scripts/train.py [CONFIG.yaml] [section.key=value ...]"""

import sys
from pathlib import Path

import polytorch

QUICKSTART = Path(__file__).resolve().parents[1] / "configs" / "quickstart.yaml"


def main(arguments: list[str]) -> None:
    config = arguments.pop(0) if arguments and arguments[0].endswith((".yaml", ".yml")) else QUICKSTART
    result = polytorch.run(config, *arguments)
    print(result)

    # `result.predict(x)` takes new rows in the data's own units, and `result.model` is a torch module.
    print(f"\nTo bring this result back: polytorch.load({str(result.run)!r})")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except polytorch.PolytorchError as error:
        sys.exit(f"error: {error}")
