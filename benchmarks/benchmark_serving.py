"""The same as `jetllama bench`."""

import sys

from jetllama.cli.main import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
