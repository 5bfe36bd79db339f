"""The exceptions of the packages that do not import TensorFlow."""


class RankMismatchError(RuntimeError):
    """The ranks cannot execute a collective. Users receive a `FailedPreconditionError`."""


class CollectiveArgumentError(ValueError):
    """One rank's argument is invalid. Users receive an `InvalidArgumentError` on every rank."""
