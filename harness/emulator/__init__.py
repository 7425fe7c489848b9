"""The emulator: a target that runs firmware on the host and models its cycles. docs/design.md defines the terms.

From the outside in: `emulator` is the class that users open. It runs rows through `batches`, which may share them out
among `copies` of the chip, and has `audit` check them. `main_thread` runs the firmware from reset. All of these work on
a `system.chip.System`, which is a `cpu` with its exceptions and peripherals around it.

A `cpu` owns the `memory`, the decoded `code` and two engines: `unicorn`, which is the reference, and `llvm`, which
translates hot code. The compiled `driver` hands each block to one of them, with the help of `rows`, `meter` and
`pages`. Python and compiled code share the records of `machine` and the array of `registers`.
"""
