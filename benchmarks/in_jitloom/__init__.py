"""The models and steps in jitloom. `in_torch` mirrors it name for name."""
