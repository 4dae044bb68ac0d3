"""An SBML model as text in jid's own language: each symbol's value, rate and events."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import libsbml

from jid.formula.parsing import NAME
from jid.io.mathml import number_text, spelled, text_of, unsupported

MAX_BYTES = 100_000_000


class SbmlEvent(NamedTuple):
    """If it is `primed`, it happens at the start too if its trigger is true there."""

    trigger: str
    changes: dict[str, str]
    primed: bool


class SbmlModel(NamedTuple):
    """All by the names of species, compartments and parameters.

    Attributes:
        initial: Each one's value at the start, if the model gives that.
        rules: The expressions that some equal at all times, as the reactions' rates do.
        rates: The derivatives of those that move.
        volumes: For each species that is a concentration, its compartment.
        names: All that a condition may set.
    """

    initial: dict[str, str]
    rules: dict[str, str]
    rates: dict[str, str]
    volumes: dict[str, str]
    species: set[str]
    events: list[SbmlEvent]
    names: set[str]


def read_sbml(path: Path) -> SbmlModel:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path.name} has over {MAX_BYTES:,} bytes.")
    document = libsbml.readSBMLFromFile(str(path))
    if (model := document.getModel()) is None or document.getNumErrors(libsbml.LIBSBML_SEV_FATAL):
        raise ValueError(f"{path.name} holds no SBML model that can be read.")
    _require_supported(document, model)
    functions = {each.getId(): each for each in model.getListOfFunctionDefinitions()}

    def text(holder: libsbml.SBase, meanings: dict[str, str] | None = None) -> str:
        return text_of(holder.getMath(), meanings or {}, functions)

    initial, volumes = _initial(model)
    initial |= {spelled(x.getSymbol()): text(x) for x in model.getListOfInitialAssignments()}
    rules = {spelled(x.getVariable()): text(x) for x in model.getListOfRules() if not x.isRate()}
    rates = {spelled(x.getVariable()): text(x) for x in model.getListOfRules() if x.isRate()}
    flows: dict[str, list[str]] = {}
    for reaction in model.getListOfReactions():
        law, name = reaction.getKineticLaw(), spelled(reaction.getId())
        own = law.getListOfLocalParameters() if model.getLevel() > 2 else law.getListOfParameters()
        rules[name] = text(law, {each.getId(): number_text(each.getValue()) for each in own})
        sides = reaction.getListOfReactants(), reaction.getListOfProducts()
        for sign, side in zip("-+", sides, strict=True):
            for part in side:
                size = part.getStoichiometry()
                count = number_text(1.0 if math.isnan(size) else size)
                if part.isSetStoichiometryMath():
                    count = text(part.getStoichiometryMath())
                if part.isSetId():
                    initial.setdefault(spelled(part.getId()), count)
                    count = spelled(part.getId())
                flows.setdefault(part.getSpecies(), []).append(f"{sign} {count}*{name}")
    for species in model.getListOfSpecies():
        name, volume = spelled(species.getId()), volumes.get(spelled(species.getId()))
        if name in rules or name in rates or species.getConstant():
            continue
        terms = [] if species.getBoundaryCondition() else flows.get(species.getId(), [])
        factor = species.getConversionFactor() or model.getConversionFactor()
        if terms:
            rates[name] = f"({' '.join(terms)})*{spelled(factor) if factor else 1}/{volume or 1}"
        if volume in rates:
            rates[name] = f"{rates.get(name, 0)} - {name}*{rates[volume]}/{volume}"

    notes, events = list[SbmlEvent](), list[SbmlEvent]()
    for place, event in enumerate(model.getListOfEvents()):
        changes = {spelled(x.getVariable()): text(x) for x in event.getListOfEventAssignments()}
        if not changes:
            continue
        trigger, primed = text(event.getTrigger()), not event.getTrigger().getInitialValue()
        # An earlier event of the same instant may change what this one reads. So before any of
        # them happens, this one notes that it is due, and the values that it will assign.
        changed, due = {name for each in events for name in each.changes}, f"due__{place}"
        lasts, early = event.getTrigger().getPersistent(), event.getUseValuesFromTriggerTime()
        stale = [n for n, x in changes.items() if early and changed & names_behind(x, rules)]
        if stale or (lasts and changed & names_behind(trigger, rules)):
            noted = {f"{name}__{due}": changes[name] for name in stale} | {due: "1"}
            notes.append(SbmlEvent(trigger, noted, primed))
            initial |= dict.fromkeys(noted, "0")
            changes |= {name: f"{name}__{due}" for name in stale} | {due: "0"}
            trigger, primed = f"({due} > 0.5 and {1 if lasts else trigger})", True
        for name, volume in volumes.items():
            # An event that resizes a compartment keeps the amounts in it.
            if volume in changes and name not in rules:
                changes[name] = f"{changes.get(name, name)}*{volume}/{changes[volume]}"
        events.append(SbmlEvent(trigger, changes, primed))
    species = {spelled(each.getId()) for each in model.getListOfSpecies()}
    names = {*initial, *species, *(spelled(x.getId()) for x in model.getListOfParameters())}
    return SbmlModel(initial, rules, rates, volumes, species, [*notes, *events], names)


def names_behind(text: str, rules: Mapping[str, str]) -> set[str]:
    """Those in the `text`, and in all the `rules` that it draws on."""
    waiting, seen = [text], set[str]()
    while waiting:
        names = set(re.findall(NAME, waiting.pop())) - seen
        seen |= names
        waiting += [rules[name] for name in names if name in rules]
    return seen


def _initial(model: libsbml.Model) -> tuple[dict[str, str], dict[str, str]]:
    values = {x.getId(): x.getValue() for x in model.getListOfParameters() if x.isSetValue()}
    for compartment in model.getListOfCompartments():
        values[compartment.getId()] = compartment.getSize() if compartment.isSetSize() else 1.0
    initial = {spelled(n): number_text(x) for n, x in values.items() if not math.isnan(x)}
    volumes = {}
    for species in model.getListOfSpecies():
        name, volume = spelled(species.getId()), spelled(species.getCompartment())
        point = model.getCompartment(species.getCompartment()).getSpatialDimensionsAsDouble() == 0
        if not (amount := species.getHasOnlySubstanceUnits() or point):
            volumes[name] = volume
        level, total = species.getInitialConcentration(), species.getInitialAmount()
        if species.isSetInitialConcentration() and not math.isnan(level):
            initial[name] = number_text(level) + f"*{volume}" * amount
        elif species.isSetInitialAmount() and not math.isnan(total):
            initial[name] = number_text(total) + f"/{volume}" * (not amount)
    return initial, volumes


def _require_supported(document: libsbml.SBMLDocument, model: libsbml.Model) -> None:
    packages = [document.getPlugin(k).getPackageName() for k in range(document.getNumPlugins())]
    packages += map(document.getUnknownPackagePrefix, range(document.getNumUnknownPackages()))
    for package in packages:
        # Level 2 has no packages, and level 3 lists its own core mathematics among them.
        needed = document.getLevel() > 2 and document.getPackageRequired(package)
        if package == "comp":
            needed = model.getPlugin("comp").getNumSubmodels()
        if (needed or package == "fbc") and package != "l3v2extendedmath":
            raise unsupported(f"the SBML package {package!r}")
    events, reactions = list(model.getListOfEvents()), list(model.getListOfReactions())
    homes = [species.getCompartment() for species in model.getListOfSpecies()]
    features = {
        "algebraic rules": any(rule.isAlgebraic() for rule in model.getListOfRules()),
        "fast reactions": any(each.isSetFast() and each.getFast() for each in reactions),
        "reactions without a kinetic law": not all(each.isSetKineticLaw() for each in reactions),
        "events without a trigger": not all(event.isSetTrigger() for event in events),
        "delays of events": any(event.isSetDelay() for event in events),
        "priorities of events": len(events) > 1 and any(x.isSetPriority() for x in events),
        "constraints": model.getNumConstraints(),
        "species without a compartment": not all(map(model.getCompartment, homes)),
    }
    for feature, present in features.items():
        if present:
            raise unsupported(f"SBML's {feature}")
