"""The one exception that the command line shows as a message and not as a traceback."""


class LabError(Exception):
    """A mistake in what the user gave us. The message names the cause."""
