"""`help()` is enough to use each public name, and its examples run."""

import doctest
import inspect
import re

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
MAIN_CALLS = {"identify", "refine", "assemble", "recover", "monte_carlo", "design", "Model"}
WITH_EXAMPLES = MAIN_CALLS | {name for name in PUBLIC if ">>>" in (PUBLIC[name].__doc__ or "")}


@pytest.mark.parametrize("name", sorted(WITH_EXAMPLES))
def test_the_example_runs(name):
    names = {"jax": jax, "jnp": jnp, "np": np, "jid": jid}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, "", 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def lacking(member):
    text = member.__doc__ or ""
    if not text:
        yield "a docstring"
    # The constructors of results and enumerations are not for users.
    function = vars(member).get("__init__") if inspect.isclass(member) else member
    if not inspect.isroutine(function) or "Attributes:" in text:
        return
    signature = inspect.signature(function)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"the options behind **{name}"
        elif name != "self" and not re.search(rf"\b{name}\b", text):
            yield name
    if function is member and signature.return_annotation is not None and "Returns" not in text:
        yield "Returns"


def test_every_call_tells_what_it_takes_and_returns():
    found = {name: list(lacking(member)) for name, member in PUBLIC.items()}
    assert {name: missing for name, missing in found.items() if missing} == {}
