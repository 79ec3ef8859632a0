"""Reading data sets, for both front ends."""
