"""The error for a job that cannot go on, where hpcpar knows why."""


class RunError(Exception):
    """Its message names the cause and the fix, so it is shown without a traceback."""
