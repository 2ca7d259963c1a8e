"""The CUDA backend: the choice of tile, a model of its time, and the launch."""
