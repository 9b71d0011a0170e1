"""The same as `jetllama serve`."""

import sys

from jetllama.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
