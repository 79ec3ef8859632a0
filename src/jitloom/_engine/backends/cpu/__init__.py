"""Vectorised, threaded C, compiled when first needed."""
