"""The test modules that `mcu-harness selftest` gives to pytest, of which it runs one.

`contract` builds its own firmware and tries all that a target promises. For a user's own firmware, `image` tries the
agent and the port in it, and `probe` a release behind a debug probe. `own_firmware` has what those two share.
"""
