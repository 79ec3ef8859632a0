"""Passes over the graph of primitives, and the analyses that they share."""
