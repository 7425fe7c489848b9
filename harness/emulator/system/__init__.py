"""All that surrounds the core: exceptions, timers, peripherals, stubs and semihosting.

`chip.System` is the way in. It joins a `Cpu` to the parts below, whose state is the `Surroundings` of `state`. These
parts are Python, and cost nothing until the firmware uses them.

- Running: `loop` runs the Cpu and handles each of its stops, `timeline` keeps the time and starts each row afresh,
  `sleep` passes the time while the core waits, and `paths` runs a model from an interrupt to a place.
- Exceptions: `nvic` chooses one, `ticks` finds its instruction, and `exceptions` enters and leaves it. `stacks` and
  `tasks` follow task switches.
- Registers: `peripherals` serves an access, from `control`, `timers` and `mpu` for the core's own, or from the test's
  `rules` and `feeds`. `shortcuts` hands the simple ones to compiled code. `pico` models the RP2040 and the RP2350.
- Waits: `polls` notices one, `moments` saves its state, and `polling` works out which value would end it. `delays`
  shortens those of start-up.
- Guards: `bars` forbids what `mpu` and `dma` say, and `heap` watches sbrk.
- Looking up: `places` finds what a test names, and `arrays` the variable at an address.
- Code that Python stands in for: `breakpoints` runs `stubs` and ROM routines, and `instructions` runs the rare
  instructions, among them those of `csrs` and `semihosting`.
"""
