"""What results need to be pickled, and to leave a function exported by `jax.export`."""

import dataclasses
import pickle
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
from jaxtyping import PyTree

Class = TypeVar("Class", bound=type[eqx.Module])


class _State(dict[str, object]):
    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        try:
            return pickle.loads, (pickle.dumps(dict(self)),)
        except (pickle.PicklingError, AttributeError):
            import cloudpickle

            return pickle.loads, (cloudpickle.dumps(dict(self)),)


class Picklable(eqx.Module):
    """A module that `pickle` takes even if it holds the user's lambdas or local functions."""

    def __getstate__(self) -> _State:
        return _State(vars(self))


def exportable(cls: Class) -> Class:
    """Register a module that has no static fields, so that its name tells its whole structure."""
    structure: PyTree = jax.tree.structure(cls(*(0 for _ in dataclasses.fields(cls))))
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jid.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: structure.node_data()[1],
    )
    return cls
