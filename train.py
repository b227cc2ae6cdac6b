"""Train a detector and score it, for example: python train.py sampler=class_aware dataset=toy"""

import sys

from oidet.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
