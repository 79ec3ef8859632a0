"""Export to a shared library, which holds the CPU backend's plans, its runner and the weights."""
