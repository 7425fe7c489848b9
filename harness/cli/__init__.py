"""The `mcu-harness` command and its subcommands.

`main` reads the command line with `parser`, and calls one function of `commands`. Those modules import nothing slow,
so that `--help` answers at once. The larger commands have modules of their own: `first_test` writes the test of a
function with `guessed_arguments` and `generated`, `validate/` checks a network, and `selftest/` tests a board.
"""
