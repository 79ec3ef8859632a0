"""The processes that an MPI launcher has started together, and how they talk."""
