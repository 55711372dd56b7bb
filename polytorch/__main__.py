"""`python -m polytorch` is the command `polytorch`."""

import sys

from polytorch.cli import main

if __name__ == "__main__":
    sys.exit(main())
