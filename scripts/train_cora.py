"""Train the GCN on Cora. Accepts the flags of `ignite-es train`."""

import sys

from ignite_es.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", "cora", *sys.argv[1:]]))
