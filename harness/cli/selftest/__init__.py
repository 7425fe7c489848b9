"""The test modules that `mcu-harness selftest` gives to pytest."""
