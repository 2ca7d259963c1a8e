"""What only calls on a GPU need: its description, the choice of tile, and scratch memory."""
