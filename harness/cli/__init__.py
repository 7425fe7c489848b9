"""The `mcu-harness` command and its subcommands."""
