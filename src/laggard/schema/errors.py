"""The one error that users are meant to see."""


class LaggardError(Exception):
    """Bad input or usage. The message names the file, the place and the cause."""
