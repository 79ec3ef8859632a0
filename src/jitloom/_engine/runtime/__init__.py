"""Recorded values, and the flush that turns them into a cached plan and runs it."""
