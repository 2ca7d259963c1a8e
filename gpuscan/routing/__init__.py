"""Sends each call the way that its tensors and the state of torch require."""
