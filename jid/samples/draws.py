"""The error that noise makes in [G | b], found by adding that noise again.

Every front end with named readings draws its noise here. Noise of random signs gives the draws.
Noise and its opposite cancel to first order, so their mean response is the second-order bias.
"""

import dataclasses
import math
import operator
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jid.formula.expression import Call, Derivative, Expression, Name, Piece, nodes, shift_of
from jid.formula.formula import Formula
from jid.runtime.arrays import NumArray, hashed, namespace, signs
from jid.runtime.backend import mapped, surely
from jid.samples.dealing import DEALS, Deal
from jid.samples.rule import Fields, Rule, columns_of
from jid.solver.margins import DRAWS

# Noise is added to a variable, by name, or to a whole integrand.
Source = str | Expression
# The step of a finite difference, as a share of a variable's spread.
NUDGE = 1e-6


class Responses(NamedTuple):
    """Draws of the error in [G | b] about its mean, and that mean."""

    draws: Float[NumArray, "draws rows columns"]
    bias: Float[NumArray, "rows columns"]


def tested_responses(
    rule: Rule,
    formula: Formula,
    values: Mapping[str, NumArray],
    raw: Float[NumArray, "rows columns"],
    sizes: Mapping[Source, NumArray],
    count: int,
    spikes: Collection[Source] = (),
    singly: bool = False,
) -> Responses:
    """For the `raw` columns that a `rule` makes of `values`, whose noise has these `sizes`.

    The noise of the `spikes` lies in a few samples. Versions of the record may be taken `singly`.
    """
    xp, samples = rule.xp, math.prod(rule.shape)
    noisy = pieces_with(formula, [source for source in sizes if isinstance(source, str)])
    if not noisy and not spikes:
        return Responses(xp.zeros((count, *raw.shape)), xp.zeros(raw.shape))
    # A law in discrete time has a row for each sample, and every draw should have every row.
    dealt = len(rule.lines) == 1 and samples >= fewest_dealt(count) and not formula.discrete
    deal = Deal(samples, count // DEALS) if dealt else None
    if deal and not spikes and _is_pointwise(rule, formula):
        return _in_two_passes(rule, formula, values, sizes, deal)

    def columns(noise: Mapping[Source, NumArray]) -> NumArray:
        moved = {name: array + noise[name] for name, array in values.items() if name in noise}
        before, after = rule.fields(values), rule.fields({**values, **moved})
        versions = len(next(iter(noise.values())))

        def field(integrand: Expression) -> NumArray:
            found = xp.broadcast_to(after(integrand), (versions, *rule.shape))
            # Noise may step outside a function's domain.
            if not surely(xp.isfinite(found.sum())):
                found = xp.where(xp.isfinite(found), found, before(integrand))
            return found + noise[integrand] if integrand in noise else found

        return formula.mix(rule.tested(field, formula.pieces, versions))

    return responses(columns, raw, sizes, count, 1 if singly else rule.capacity, deal, spikes)


def fewest_dealt(count: int) -> int:
    """The samples that give each of `count` draws enough of them."""
    return DRAWS * count // DEALS


def responses(
    columns: Callable[[Mapping[Source, NumArray]], NumArray],
    raw: Float[NumArray, "rows columns"],
    sizes: Mapping[Source, NumArray],
    count: int,
    at_once: int = 1,
    deal: Deal | None = None,
    spikes: Collection[Source] = (),
) -> Responses:
    """From whole versions of a record. `columns` gives [G | b] for up to `at_once` noises."""
    xp = namespace(raw, *sizes.values())
    bits = {source: _bits(source, size) for source, size in sizes.items()}
    holders = deal.draws(xp.arange(deal.size)) if deal else np.zeros(0)
    # Each version has a bit for its random signs, a factor for them, and whether it is dealt.
    opposites = [(0, -1, 0), (0, 1, 0)]
    draws = [(bit, 1, 1) for bit in deal.order] if deal else [(bit, 1, 0) for bit in range(count)]
    versions = np.array(list(dict.fromkeys([*opposites, *draws])))

    def noise(source: Source, group: NumArray) -> NumArray:
        bit, factor, dealt = group.T.reshape(3, -1, *[1] * sizes[source].ndim)
        if deal and source in spikes:
            # Two lone spikes in one hand might cancel, so each is in every draw.
            factor = factor * xp.where(dealt, deal.hands**-0.5, 1.0)
        elif deal:
            # The same noise as in a formula that takes two passes.
            held = (holders[0] == bit).astype(np.int8) - (holders[1] == bit)
            bit, factor = xp.where(dealt, 0, bit), xp.where(dealt, held, factor)
        else:
            factor = factor.astype(np.int8)
        odd = (bits[source] >> bit.astype(np.uint32)).astype(np.int8) & 1
        return sizes[source] * ((1 - 2 * odd) * factor)

    groups = -(-len(versions) // at_once)
    grouped = xp.asarray(np.resize(versions, (groups, -(-len(versions) // groups), 3)))
    found = mapped(lambda group: columns({key: noise(key, group) for key in sizes}), grouped)
    found = found.reshape(-1, *raw.shape)[: len(versions)]
    scatter = found[-count:] - found[-count:].mean(axis=0)
    scale = math.sqrt(deal.hands if deal else count / max(count - 1, 1))
    return Responses(scale * scatter, found[:2].mean(axis=0) - raw)


def _in_two_passes(
    rule: Rule,
    formula: Formula,
    values: Mapping[str, NumArray],
    sizes: Mapping[Source, NumArray],
    deal: Deal,
) -> Responses:
    """The integrands change under the noise and under its opposite, and the tests are dealt."""
    opposites = np.array([[1.0], [-1.0]])
    noise = {n: opposites * (sizes[n] * signs(_bits(n, sizes[n]))) for n in values if n in sizes}
    change = changes(rule, values, {name: values[name] + noise[name] for name in noise})
    dealt = dataclasses.replace(rule, tests=[{k: deal.of(t) for k, t in rule.tests[0].items()}])

    def field(integrand: Expression) -> NumArray:
        return (noise[integrand.name] if isinstance(integrand, Name) else change(integrand)).ravel()

    def responses_of(pieces: list[Piece]) -> Responses:
        tested = dealt.tested(field, pieces, deal.hands).reshape(len(deal.order), -1, len(pieces))
        mean = tested.mean(axis=0)
        draws = columns_of(formula, math.sqrt(deal.hands) * (tested[deal.order] - mean), pieces)
        return Responses(draws, columns_of(formula, deal.hands * mean, pieces))

    # A variable's own change is the same for any values, so the trials of a study share that part.
    noisy = pieces_with(formula, noise)
    bare = [piece for piece in noisy if isinstance(piece.integrand, Name)]
    others = [piece for piece in noisy if piece not in bare]
    if not bare or not others:
        return responses_of(noisy)
    return Responses(*map(operator.add, responses_of(bare), responses_of(others)))


def changes(rule: Rule, values: Mapping[str, NumArray], moved: Mapping[str, NumArray]) -> Fields:
    """That of each integrand, when some variables take the `moved` values."""
    return change_between(rule.fields(values), rule.fields({**values, **moved}))


def change_between(before: Fields, after: Fields) -> Fields:
    def change(integrand: Expression) -> NumArray:
        found = after(integrand) - before(integrand)
        xp = namespace(found)
        # Noise may step outside a function's domain.
        return found if surely(xp.isfinite(found.sum())) else xp.where(xp.isfinite(found), found, 0)

    return change


def tested_changes(
    rule: Rule, formula: Formula, change: Mapping[str, Fields], versions: int = 1
) -> list[NumArray]:
    """What the `change` of the integrands under each of some names does to [G | b]."""

    def field(marked: Expression) -> NumArray:
        assert isinstance(marked, Call)
        return change[marked.function](*marked.arguments)

    # One pass takes all the names: each integrand is marked with that which changes.
    felt = {name: pieces_with(formula, [name]) for name in change}
    marked = [Piece(p.orders, Call(name, (p.integrand,))) for name in felt for p in felt[name]]
    ends = np.cumsum([len(pieces) for pieces in felt.values()])[:-1]
    parts = rule.xp.split(rule.tested(field, marked, versions), ends, axis=-1)
    return [columns_of(formula, *pair) for pair in zip(parts, felt.values(), strict=True)]


def pieces_with(formula: Formula, variables: Collection[str]) -> list[Piece]:
    """Those that depend on any of these variables."""

    def depends(piece: Piece) -> bool:
        names = (node.name for node in nodes(piece.integrand) if isinstance(node, Name))
        return any(name in variables or shift_of(name).variable in variables for name in names)

    return list(filter(depends, formula.pieces))


def inner_derivatives(pieces: Collection[Piece]) -> list[Derivative]:
    """The innermost come first, because the others are taken of them."""
    found = [node for piece in pieces for node in nodes(piece.integrand)]
    return [*dict.fromkeys(node for node in reversed(found) if isinstance(node, Derivative))]


def has_inner_derivative(pieces: Collection[Piece]) -> bool:
    return bool(inner_derivatives(pieces))


def _is_pointwise(rule: Rule, formula: Formula) -> bool:
    """Whether a sample's noise changes the integrands at that sample alone."""
    return not (has_inner_derivative(formula.pieces) or rule.interpolations or rule.retiming)


def _bits(source: Source, like: NumArray) -> NumArray:
    """The signs follow the name, so that every formula on a record sees the same noise."""
    places = namespace(like).arange(like.size, dtype=np.uint32)
    return hashed(places + np.uint32(zlib.crc32(str(source).encode()))).reshape(like.shape)
