"""python -m nbinfer: the `nbinfer` command."""

import sys

from nbinfer.cli import main

if __name__ == "__main__":
    sys.exit(main())
