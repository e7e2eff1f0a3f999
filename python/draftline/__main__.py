"""`python -m draftline`: the command line."""

import sys

from draftline.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
