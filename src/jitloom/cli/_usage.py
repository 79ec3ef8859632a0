"""What a subcommand raises when its input is at fault."""


class UsageError(Exception):
    """Shown as one line, without a traceback."""
