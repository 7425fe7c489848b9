"""The records of `harness.firmware.abi` that a plan refers to."""

from harness.firmware.abi import Location, Locations, Slot

__all__ = ["Location", "Locations", "Slot"]
