"""`python -m hotloop`, which is the same as the `hotloop` command."""

import sys

from hotloop.cli import main

if __name__ == "__main__":
    sys.exit(main())
