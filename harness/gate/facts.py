"""The conditions of a measurement. Two measurements can be compared only if these are equal."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness import timing
from harness.firmware.image import Image
from harness.firmware.target_kinds import TARGET_KINDS
from harness.gate.record import Build, Entry, Key, encode
from harness.target.device import Device
from harness.target.listening import Check, Source
from harness.target.model import Model
from harness.target.target import Target

STAND_INS = "set of stubs and register rules"
GUESSES = "set of start-up guesses"


def blank_entry(key: Key, device: Device, model: Model | None = None, check: Check | None = None) -> Entry:
    """An entry with its facts, and nothing measured yet. Plain calls have no model, and plain runs no check."""
    facts = _of_device(device) | (_of_model(model) if model else {}) | (_of_check(check) if check else {})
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


def changed_facts(old: Entry, new: Entry) -> Iterator[str]:
    """Says of each fact that differs what it was and what it is."""
    for name in old.facts if old.from_format_1 else old.facts | new.facts:
        before, after = old.facts.get(name), new.facts.get(name)
        if before != after:
            yield f"its {name} was {_shown(before)}, and is {_shown(after)}"


def image_of(device: Device) -> Image | None:
    return device.image if isinstance(device, Target) else None


def build_of(image: Image) -> Build:
    sizes: Counter[str] = Counter()
    for symbol in {symbol.address: symbol for symbol in image.symbols if symbol.is_code and symbol.size}.values():
        sizes[(image.function_at(symbol.address) or symbol).display_name] += symbol.size
    return Build(image.flash_sha256, image.compiler, image.flash_bytes, image.ram_bytes, dict(sorted(sizes.items())))


def _of_device(device: Device) -> dict[str, Any]:
    where = device.name.partition("@")[2]
    facts: dict[str, Any] = {"unit": device.unit, "place": where if where in TARGET_KINDS else "board"}
    if isinstance(device, Target):
        facts["core"] = device.core
        if device.modelled and device.modelled.is_modelled:
            # Leaving out the defaults lets a later release add a field without outdating any baseline.
            flash = device.modelled.flash
            fields = [field.name for field in dataclasses.fields(flash) if getattr(flash, field.name) != field.default]
            facts |= {f"flash {name.replace('_', ' ')}": _plain(getattr(flash, name)) for name in fields}
    return facts


def _of_model(model: Model) -> dict[str, Any]:
    facts: dict[str, Any] = {STAND_INS: list(model.assumptions)}
    if model.guesses:
        facts[GUESSES] = list(model.guesses)
    for side, specs in (("input", model.inputs), ("output", model.outputs)):
        facts[f"{side} type"] = [str(spec.dtype) for spec in specs]
        facts[f"{side} shape"] = [list(spec.shape) for spec in specs]
        facts[f"{side} scale"] = [_plain(spec.scale) for spec in specs]
        facts[f"{side} zero point"] = [_plain(spec.zero_point) for spec in specs]
    return facts


def _of_check(check: Check) -> dict[str, Any]:
    facts: dict[str, Any] = {"source of rows": check.source.name.lower()}
    if check.source is Source.SEARCH:
        facts["input range"] = [[_plain(spec.min_value), _plain(spec.max_value)] for spec in check.model.inputs]
    return facts | {f"tolerance {name}": _plain(value) for name, value in check.tolerances.items() if value}


def _plain(value: Any) -> Any:
    """A value as it will be when JSON has been written and read."""
    if isinstance(value, np.ndarray) and value.ndim:
        return encode(value, must_decode=False)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    is_json = value is None or isinstance(value, int | str) or (isinstance(value, float) and np.isfinite(value))
    return value if is_json else str(value)


def _shown(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return "none" if value in (None, []) else f"{value!r:.200}"
