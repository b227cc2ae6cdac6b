# Synthetic; drawn on first use.
name: toy
root: data/toy
