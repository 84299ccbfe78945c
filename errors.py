"""The one kind of error that reaches users as a message and not as a traceback."""

import os

from .redaction import safe_text

#: `ncp --debug` sets this variable, which the ranks and other child processes inherit.
DEBUG_VARIABLE = "NCP_DEBUG"


class InputError(Exception):
    """Something the user can mend: a recipe, a file, an argument. The message names the cause."""

    #: Set when all ranks raise it and another one prints it.
    reported_elsewhere = False

    def __str__(self) -> str:
        return safe_text(super().__str__())


def is_debugging() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "0") not in ("", "0")
