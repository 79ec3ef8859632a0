"""The private engine under both front ends. See docs/architecture.md."""
