"""``python -m pynative``."""

import sys

from pynative.cli import main

if __name__ == "__main__":
    sys.exit(main())
