"""Passes from the graph to scheduled loop nests."""
