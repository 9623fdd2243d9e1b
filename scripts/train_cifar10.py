"""Train the CNN on CIFAR-10. Accepts the flags of `ignite-es train`."""

import sys

from ignite_es.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", "cifar10", *sys.argv[1:]]))
