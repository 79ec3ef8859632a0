"""The models and steps in PyTorch. `in_jitloom` mirrors it name for name."""
