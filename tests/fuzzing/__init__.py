"""The differential fuzzer. `python -m fuzzing --help` describes its long mode."""
