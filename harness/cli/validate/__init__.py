"""`mcu-harness validate`, and the test that `mcu-harness init` writes to do the same."""
