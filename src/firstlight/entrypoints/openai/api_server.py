"""`python -m firstlight.entrypoints.openai.api_server` is `firstlight serve`."""

import sys

from firstlight.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
