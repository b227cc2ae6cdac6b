"""The second stage of Faster R-CNN, one file for each kind."""
