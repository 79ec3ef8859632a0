"""`to_static`: captures a function as a program, which replays without running its Python."""
