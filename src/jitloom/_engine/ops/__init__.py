"""Every op, layer, loss and optimiser update, once, by family, as composites of primitives."""
