"""The exceptions that users see."""


class Error(Exception):
    """Base of every error that tensorsched raises on purpose."""


class ComputeError(Error):
    """A computation is declared in a way that has no meaning, or is past a limit."""


class ScheduleError(Error):
    """A scheduling step would change the result, or cannot be carried out."""


class DeviceError(Error):
    """A GPU is missing or has failed, or its simulator has found a fault."""
