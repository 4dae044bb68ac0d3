"""Whose line of Python made a traced operation: the user's, or jid's."""

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import NamedTuple

from jax.extend.core import JaxprEqn

_JID = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD = os.path.dirname(contextlib.__file__)
# These act on behalf of whoever calls them.
_LIBRARIES = frozenset({"diffrax", "equinox", "jax", "jaxtyping", "lineax", "optax", "optimistix"})


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}, in {self.function}"

    @property
    def is_users(self) -> bool:
        return not self.file.startswith(_JID)


def line_of(equation: JaxprEqn) -> SourceLine | None:
    """The innermost line outside the libraries. None leaves it to the call around the equation."""
    if (traceback := equation.source_info.traceback) is None:
        return None
    for code, place in zip(*traceback.raw_frames(), strict=True):
        if not _is_library(code.co_filename):
            return SourceLine(code.co_filename, traceback.code_addr2line(code, place), code.co_name)
    return None


def where_from(nested: Iterable[JaxprEqn]) -> str:
    """The line of the last of these equations, each of which lies inside the one before it."""
    lines = [line for line in map(line_of, nested) if line]
    lines = [line for line in lines if line.is_users] or lines
    return str(lines[-1]) if lines else "an unknown line"


@functools.cache
def _is_library(file: str) -> bool:
    installed = file.rpartition("-packages" + os.sep)[2].split(os.sep)[0]
    return installed in _LIBRARIES or os.path.dirname(file) == _STANDARD
