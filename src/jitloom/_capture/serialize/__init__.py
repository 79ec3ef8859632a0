"""Programs in files: primitives, control flow and weights. docs/static.md gives the format."""
