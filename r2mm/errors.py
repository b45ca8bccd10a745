"""The error for mistakes that a user can put right."""


class UserError(ValueError):
    """Bad input. The message is one line that names the cause; commands print it with no traceback."""
