"""`mcu-harness validate`, and the test that `mcu-harness init` writes to do the same.

`options` is the command line of both. `model` sets the network up and describes it, and `plan` chooses its checks.
Each step is kept as a call of the library, which `run` makes and `as_test` writes down, so the two cannot differ.
"""
