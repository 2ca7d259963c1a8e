"""A call as plain values, and its checks. Nothing here reads a tensor's data or runs a kernel."""
