"""Errors that jaxfuse raises itself."""


class JaxfuseError(RuntimeError):
    """A kernel could not be built or run. The message names the kernel and the cause."""
