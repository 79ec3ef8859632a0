"""The IR of a capture: guards, instructions on arrays and numbers, and the result's recipe."""
