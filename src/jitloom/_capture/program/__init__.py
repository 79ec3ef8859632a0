"""What a capture yields: instructions on arrays and numbers, and how to build the results."""
