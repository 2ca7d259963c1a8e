"""The CPU's backend. Its kernels choose their tiles as they run."""
