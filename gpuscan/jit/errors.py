"""What the loader raises."""


class TemplateError(ValueError):
    """A template cannot be read or rendered."""


class BuildError(RuntimeError):
    """A kernel cannot be built. `log` holds the compiler's whole output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class CacheMiss(RuntimeError):
    """A kernel is not in the cache, and GPUSCAN_NO_BUILD forbids building it."""


class KernelError(RuntimeError):
    """A user's function threw an exception, or a launch of its failed."""
