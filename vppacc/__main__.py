"""`python -m vppacc`."""

import sys

from vppacc._cli import main

if __name__ == "__main__":
    sys.exit(main())
