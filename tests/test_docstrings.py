"""`help()` is enough to use each public name, and its examples run."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jid


def public():
    found = {name: getattr(jid, name) for name in jid.__all__}
    found |= {f"families.{name}": getattr(jid.families, name) for name in jid.families.__all__}
    for name, kind in list(found.items()):
        for base in reversed(kind.__mro__) if inspect.isclass(kind) else ():
            if base.__module__.startswith("jid."):
                members = {key: getattr(base, key, None) for key in vars(base) if key[0] != "_"}
                found |= {f"{name}.{k}": v for k, v in members.items() if inspect.isroutine(v)}
    return found


PUBLIC = public()
WITH_EXAMPLES = {name for name in PUBLIC if ">>>" in (PUBLIC[name].__doc__ or "")}


@pytest.mark.parametrize("name", sorted(WITH_EXAMPLES))
def test_the_example_runs(name):
    names = {"jax": jax, "jnp": jnp, "np": np, "jid": jid}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, "", 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
