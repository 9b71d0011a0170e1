"""The same as `jetllama chat`."""

import sys

from jetllama.cli.main import main

if __name__ == "__main__":
    main(["chat", *sys.argv[1:]])
