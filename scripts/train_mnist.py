"""Train the MLP on MNIST. Accepts the flags of `ignite-es train`."""

import sys

from ignite_es.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", "mnist", *sys.argv[1:]]))
