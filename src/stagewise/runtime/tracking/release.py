"""Free tensors that would otherwise wait for the cycle collector, which knows nothing of how large they are."""


def drop_tracebacks(error: BaseException, earlier: BaseException | None) -> None:
    """Strip an error and its causes of their frames, so that whoever keeps it, as a notebook does, keeps no tensors.

    Nothing is lost, since a rank's error has the traceback in its text. `earlier` is the error that the caller is
    handling, if any, which is left alone.
    """
    error.__traceback__ = None
    for link in (error.__cause__, error.__context__):
        if link is not None and link is not earlier and link.__traceback__ is not None:
            drop_tracebacks(link, earlier)
