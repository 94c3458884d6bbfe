"""Go on after a trial has failed, and log that.

Planning runs the user's code on rows and in ways that the user never asked for, so a failure there is often an answer
and not a fault. A real fault shows again in the real step.
"""

import contextlib
import dataclasses
import logging

from stagewise.errors import RankLost

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class MayFail(contextlib.AbstractContextManager[None]):
    """Like `contextlib.suppress(catches)`, but it logs `consequence` with the exception.

    An exception of the type `raises` always gets through. By default that is `RankLost`, since a trial borrows weights
    from other ranks, and nothing can go on without them.
    """

    consequence: str
    catches: type[Exception] | tuple[type[Exception], ...] = Exception
    raises: type[Exception] = RankLost

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, self.catches) or isinstance(error, self.raises):
            return False
        logger.info("%s: %r", self.consequence, error)
        return True
