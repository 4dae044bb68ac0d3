"""A `Study` as plain arrays and as a table."""

import os
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jid.io.atomic import write_atomically
from jid.runtime.arrays import is_key
from jid.solver.certificate import Status

if TYPE_CHECKING:
    from jid.montecarlo.study import Study

FORMAT = 1
# An input with more entries than this, such as a field, stays out of a table.
_MOST_INPUT_COLUMNS = 256


def save(study: "Study", path: str | os.PathLike[str]) -> None:
    arrays: dict[str, Any] = {
        "format": FORMAT,
        **{name: getattr(study, name) for name in ("terms", "targets", "indices", "coefficients")},
        **vars(study.certificate),
        **_inputs(study),
        "statuses": list(study.counts),
        "counts": list(study.counts.values()),
        "mean": study.mean,
        "std": study.std,
        "verdict": str(study.verdict),
    }
    write_atomically(path, lambda file: np.savez(file, **arrays))


def to_dataframe(study: "Study") -> Any:
    """Every header starts with a word of jid's, so no spreadsheet takes a term for a formula."""
    import pandas as pd

    count, certificate = len(study.indices), study.certificate
    columns = {
        "status": pd.Categorical.from_codes(study.status, list(map(str, Status))),
        "rank": certificate.rank,
        "condition": certificate.condition,
        "residual": np.reshape(certificate.residual, (count, -1)).max(axis=1),
    }
    for name, leaf in _inputs(study).items():
        if leaf[0].size <= _MOST_INPUT_COLUMNS:
            for index in np.ndindex(leaf.shape[1:]):
                columns[name + "".join(f"[{k}]" for k in index)] = leaf[(slice(None), *index)]
    # A list, because a dictionary may hold one term twice.
    headers, values = list(columns), list(columns.values())
    for kind, array in (("coefficient", study.coefficients), ("bound", certificate.error_bounds)):
        headers += [
            f"{kind}[{target} ~ {term}]" for term in study.terms for target in study.targets
        ]
        values += list(np.reshape(array, (count, -1)).T)
    table = pd.DataFrame(dict(enumerate(values)), index=pd.Index(study.indices, name="trial"))
    return table.set_axis(headers, axis=1)


def _inputs(study: "Study") -> dict[str, np.ndarray]:
    return {
        f"input{jax.tree_util.keystr(path)}": np.asarray(jax.random.key_data(x) if is_key(x) else x)
        for path, x in jax.tree.leaves_with_path(study.inputs)
    }
