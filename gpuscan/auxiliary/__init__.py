"""Small tensors that gpuscan makes on the device for its own calls. Nothing here syncs."""
