"""The library's statuses as exceptions."""


class Error(RuntimeError):
    """A call failed, and changed nothing. `status` is its devpool_status."""

    status = 0


class OutOfMemoryError(Error, MemoryError):
    """A limit or the device refused."""

    status = 1


class InvalidError(Error, ValueError):
    """An argument is bad."""

    status = 2


class BadPointerError(Error):
    """The address is not that of a live block."""

    status = 3


class ConfigError(Error):
    """An environment variable cannot be read."""

    status = 4


class NoDeviceError(Error):
    """There is no such device."""

    status = 5


class UnsupportedError(Error):
    """The device or the data does not allow this."""

    status = 6


class BusyError(Error, BufferError):
    """The object is in use."""

    status = 10


_KINDS = {kind.status: kind for kind in Error.__subclasses__()}


def error_of(status: int, message: str) -> Error:
    error = _KINDS.get(status, Error)(message)
    error.status = status
    return error
