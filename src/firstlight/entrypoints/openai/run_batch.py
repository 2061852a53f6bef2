"""`python -m firstlight.entrypoints.openai.run_batch` is `firstlight run-batch`."""

import sys

from firstlight.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run-batch", *sys.argv[1:]]))
