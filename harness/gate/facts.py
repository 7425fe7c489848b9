"""The facts of an entry: the conditions under which it was measured, such as the core, the types and the tolerances.

Two entries can be compared only if their facts are equal. Baselines hold the names of facts, and messages show them.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness import timing
from harness.calling.plan import Role
from harness.firmware.image import Image
from harness.firmware.target_kinds import TARGET_KINDS
from harness.firmware.types import TypeKind
from harness.gate.addresses import may_be_address
from harness.gate.record import Build, Entry, Key, encode
from harness.target.device import Device
from harness.target.listening import Check, Source
from harness.target.model import Model
from harness.target.rehearsal import Rehearsal
from harness.target.target import Target

UNIT = "unit"
STAND_INS = "set of stubs and register rules"
GUESSES = "set of start-up guesses"
_SOURCE = "source of rows"
_CONSTANT = "constant "  # and then the name of a parameter


def blank_entry(key: Key, device: Device, model: Model | None = None, check: Check | None = None) -> Entry:
    """Return an entry with its facts, and nothing measured yet. Plain calls have no model, and plain runs no check."""
    facts = _of_device(device)
    if model:
        facts |= _of_model(model)
    if check:
        facts |= _of_check(check)
    core = device.modelled if isinstance(device, Target) else None
    image = image_of(device)
    return Entry(
        **key._asdict(),
        image=image.sha256 if image else None,
        cycle_source=device.cycle_source,
        timing_version=timing.version_of(core) if core and core.is_modelled else None,
        facts=facts,
        sets={},
        by_test=check is None,
    )


def changes(old: Entry, new: Entry) -> Iterator[str]:
    """Yield a clause for each fact that differs between two entries, which says what it was and what it is."""
    for name in old.facts if old.from_format_1 else old.facts | new.facts:
        if name == STAND_INS and name not in old.facts:
            continue  # some baselines have no record of the stubs under plain calls
        if name.startswith(_CONSTANT) and not (name in old.facts and name in new.facts):
            continue  # a release may add or drop a parameter, and some baselines have no record of constants
        before = old.facts.get(name)
        after = new.facts.get(name)
        if before != after:
            yield f"its {name} was {_shown(before)}, and is {_shown(after)}"


def unit_of(entry: Entry) -> str | None:
    """Return what an entry's counts are: "cycles", "instructions", or None on a target that has no counter."""
    return entry.facts.get(UNIT)


def is_of_strategy(entry: Entry) -> bool:
    """Say whether Hypothesis drew the entry's rows."""
    return bool(entry.facts.get(_SOURCE) == Source.STRATEGY.name.lower())


def image_of(device: Device) -> Image | None:
    """Return a device's image, or None for firmware that is reached through its own protocol."""
    return device.image if isinstance(device, Target) else None


def build_of(image: Image) -> Build:
    """Return what a baseline records of an image."""
    # Aliases share an address, and their bytes count only once.
    code = {symbol.address: symbol for symbol in image.symbols if symbol.is_code and symbol.size}
    sizes: Counter[str] = Counter()
    for symbol in code.values():
        function = image.function_at(symbol.address) or symbol
        sizes[function.display_name] += symbol.size
    return Build(image.flash_sha256, image.compiler, image.flash_bytes, image.ram_bytes, dict(sorted(sizes.items())))


def _of_device(device: Device) -> dict[str, Any]:
    where = device.name.partition("@")[2]
    facts: dict[str, Any] = {UNIT: device.unit, "place": where if where in TARGET_KINDS else "board"}
    if not isinstance(device, Target):
        return facts
    facts["core"] = device.core
    if device.modelled and device.modelled.is_modelled:
        flash = device.modelled.flash
        for field in dataclasses.fields(flash):
            value = getattr(flash, field.name)
            # Leaving out the defaults lets a later release add a field without outdating any baseline.
            if value != field.default:
                facts[f"flash {field.name.replace('_', ' ')}"] = _as_stored(value)
    return facts


def _of_model(model: Model) -> dict[str, Any]:
    facts: dict[str, Any] = {STAND_INS: list(model.assumptions)}
    if model.guesses:
        facts[GUESSES] = list(model.guesses)
    for side, specs in (("input", model.inputs), ("output", model.outputs)):
        facts[f"{side} type"] = [str(spec.dtype) for spec in specs]
        facts[f"{side} shape"] = [list(spec.shape) for spec in specs]
        facts[f"{side} scale"] = [_as_stored(spec.scale) for spec in specs]
        facts[f"{side} zero point"] = [_as_stored(spec.zero_point) for spec in specs]
    if model.rehearsal:
        facts |= {_CONSTANT + name: _as_stored(value) for name, value in _constant_numbers(model.rehearsal)}
    return facts


def _constant_numbers(rehearsal: Rehearsal) -> Iterator[tuple[str, Any]]:
    """Yield the numbers that a model passes by value, such as a mode or a length, with their parameters' names.

    Buffers are left out, since they may hold what is new in a release, such as its weights.
    """
    layout = rehearsal.bound.layout
    signature = layout.function.signature
    types = dict(signature.parameters or ()) if signature else {}
    for piece in layout.pieces:
        ctype = types.get(piece.form.name)
        if piece.form.role is Role.CONSTANT and ctype and ctype.kind is TypeKind.NUMBER:
            value = np.frombuffer(piece.data, ctype.dtype, 1)[0]
            if not may_be_address(rehearsal.target.image, value):
                yield piece.form.name, value


def _of_check(check: Check) -> dict[str, Any]:
    facts: dict[str, Any] = {_SOURCE: check.source.name.lower()}
    if check.source is Source.SEARCH:
        facts["input range"] = [_as_stored([spec.min_value, spec.max_value]) for spec in check.model.inputs]
    return facts | {f"tolerance {name}": _as_stored(value) for name, value in check.tolerances.items() if value}


def _as_stored(value: Any) -> Any:
    """Return a value as it will be once JSON has been written and read, so that it equals the baseline's copy."""
    if isinstance(value, np.ndarray) and value.ndim:
        return encode(value, must_decode=False)
    if isinstance(value, list | tuple):
        return [_as_stored(each) for each in value]
    if isinstance(value, np.generic | np.ndarray):
        value = value.item()
    is_json = value is None or isinstance(value, int | str) or (isinstance(value, float) and np.isfinite(value))
    return value if is_json else str(value)


def _shown(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return "none" if value in (None, []) else f"{value!r:.200}"
