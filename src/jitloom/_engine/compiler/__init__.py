"""Pure passes from a graph of primitives to loop nests. `pipeline` lists them in order."""
