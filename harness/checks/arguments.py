"""Refuse the bad arguments that several checks have in common."""

import numbers

from harness.errors import HarnessError
from harness.target.model import Model


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise HarnessError(f"expected a model from mcu.model(...), got {model!r:.60}")


def require_whole_number(name: str, value: object, least: int) -> None:
    if not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise HarnessError(f"{name} must be a whole number of at least {least}, got {value!r}")


def comparable(model: Model) -> Model:
    """Return the model whose outputs a reference is compared with.

    A function that gives nothing back can only have worked in place, so the Inputs that it may write become outputs.
    """
    require_model(model)
    if not model.outputs:
        model = model.in_place()
    if not model.outputs:
        raise HarnessError(f"{model.name} returns nothing and has no Output; give the model an Output to compare")
    return model
