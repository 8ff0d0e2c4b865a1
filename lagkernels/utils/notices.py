"""Filtering of the package's log records."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lagkernels.utils.formatting import format_count

_logger = logging.getLogger(__name__)


@contextmanager
def deduplicate_notices() -> Iterator[None]:
    """Log only the first warning of each kind inside the block, and then the count of the others.

    The kind is the text before the first colon, which the list of series follows. Exact repeats
    are not counted.
    """
    messages_by_kind: dict[str, set[str]] = {}

    def is_new_kind(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        message = record.getMessage()
        kind = message.partition(": ")[0]
        is_new = kind not in messages_by_kind
        messages_by_kind.setdefault(kind, set()).add(message)
        return is_new

    with ExitStack() as stack:
        # A logger's filter does not see the records of its children, so each needs its own.
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if name.startswith("lagkernels.") and isinstance(logger, logging.Logger):
                logger.addFilter(is_new_kind)
                stack.callback(logger.removeFilter, is_new_kind)
        yield
    for kind, messages in messages_by_kind.items():
        if len(messages) > 1:
            _logger.warning("%s: %s omitted", kind, format_count(len(messages) - 1, "similar note"))
