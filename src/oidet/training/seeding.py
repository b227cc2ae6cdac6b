"""Randomness that a user's part draws without our generator."""

import random

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Seed the generators of Python, NumPy and PyTorch, so that dropout and other libraries'
    augmentations repeat exactly after a resume."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch.cuda.is_initialized() or torch.backends.mps.is_available():
        torch.manual_seed(seed)
    else:  # that call would queue a seed, with a stack trace, for each kind of unused device
        torch.default_generator.manual_seed(seed)


def seed_for(*place: int) -> int:
    return int(np.random.SeedSequence(place).generate_state(1)[0])
