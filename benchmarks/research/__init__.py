"""Programs whose loops, branches and sizes change from step to step."""
