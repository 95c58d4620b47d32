"""The exceptions that the command line shows as a message and not as a traceback."""


class LabError(Exception):
    """A mistake in what the user gave us. The message names the cause."""


class TaskError(LabError):
    """A mistake in a task. The reader of task files adds where it was made."""
