"""C++ that users write: Jittor's macros, the headers that it sees, and calling it."""
