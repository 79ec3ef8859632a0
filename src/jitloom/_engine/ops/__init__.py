"""Every op, layer, loss and optimiser update, once, as a composite of meta-operators."""
