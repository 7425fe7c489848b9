"""The target that drives a board, or a stand-in for one, over a serial line."""
