"""From a program to one flat Python function that checks the guards and runs the plans."""
