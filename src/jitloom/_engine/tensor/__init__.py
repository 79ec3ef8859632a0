"""What a user holds: mutable cells, the gradient tape, and grad mode."""
