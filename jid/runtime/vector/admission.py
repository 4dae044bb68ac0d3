"""Whether a traced function runs as vector code and, if it does not, why."""

import logging
import os
import threading
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr

from jid.runtime.vector.comparison import Mismatch, compare_with_jax
from jid.runtime.vector.kernel import SWITCH, Kernel
from jid.runtime.vector.scalars import Untranslatable


class Admission(NamedTuple):
    kernel: Kernel | None
    refusal: str = ""


_known: weakref.WeakKeyDictionary[ClosedJaxpr, dict[Hashable, Admission]]
_known, _deciding = weakref.WeakKeyDictionary(), threading.RLock()


def admit(
    closed: ClosedJaxpr, batched: Sequence[bool], kept: tuple[int, ...] | None = None
) -> Admission:
    """The answer is kept for as long as the jaxpr is."""
    if os.environ.get(SWITCH, "1").lower() in ("0", "false", "off", "no"):
        return Admission(None, f"{SWITCH} turns vector code off.")
    with _deciding:
        known, key = _known.setdefault(closed, {}), (tuple(batched), kept)
        if key not in known:
            known[key] = _decide(closed, batched, kept)
        return known[key]


def _decide(closed: ClosedJaxpr, batched: Sequence[bool], kept: Sequence[int] | None) -> Admission:
    try:
        kernel = Kernel(closed, batched, kept)
        compare_with_jax(closed)
    except Untranslatable as cause:
        refusal = f"Vector code has no translation for {cause}."
        logging.getLogger("jid").info(refusal)
        return Admission(None, refusal)
    except Mismatch as cause:
        refusal = f"Vector code disagrees with JAX on the operations at {cause}."
    # JAX's operations are an open set, and XLA can run whatever surprises us here.
    except Exception as cause:
        refusal = f"The translation to vector code failed with {cause!r}."
    else:
        return Admission(kernel)
    advice = "XLA runs the function instead, which is right but slower. This is a fault in jid."
    warnings.warn(f"{refusal} {advice}", RuntimeWarning, stacklevel=2)
    return Admission(None, refusal)
