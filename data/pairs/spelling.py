"""Turns the value of a row's field into the text that a model is trained on."""

import datetime
import json
import math
import uuid
from decimal import Decimal
from typing import Any

import numpy as np

from ...errors import InputError
from ..tokenize.records import JsonNumber


def as_written(value: Any, field: str) -> str | None:
    """Return the value as its file spells it, or None if it is missing. Refuse a value that has no one spelling."""
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return None
    if isinstance(value, bytes):  # Bad bytes are let through, to be named when the row is checked.
        return value.decode(errors="surrogateescape")
    if isinstance(value, bool | float):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, str | int | np.floating | uuid.UUID) or type(value) is datetime.date:
        return str(value)
    raise InputError(f"{field} is a {type(value).__name__}, which has no one spelling; store that field as text")


def as_in_python(value: Any, field: str) -> str | None:
    """Return Python's spelling of the value, which runs that began with encoding version 1 or 2 keep."""
    if isinstance(value, JsonNumber):
        value = json.loads(value)
    return None if value is None else str(float(value) if isinstance(value, np.floating) else value)
