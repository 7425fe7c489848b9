"""The target that runs firmware on a board, or on a simulator that stands in for one.

On the device, a small C program called the *agent* (targets/agent) carries out a *job*: a list of steps that copy
inputs, call a function and check memory. The host reaches the agent over a serial line, or has a debug probe put the
agent's loop into free RAM. The modules form four layers, from the bottom up:

- Ports reach a device. `places` opens one: `attached` for a serial port, `probe` for a GDB server, or `stand_ins` for
  a simulator. `bench` lists the boards of a machine, and `locks` keeps test runs from sharing one.
- A `session` runs one job at a time through a port. `serial_session` speaks the protocol of `link`, and
  `probe_session` halts and resumes the core.
- `job` and `workspace` turn a call into steps, and `frames` runs them for many rows. `counter` makes true counts of
  the agent's ticks, and `failures` says what went wrong.
- `predictions` runs a model's rows from the state that `history` and `state` keep. `audit` and `twin` look for damage
  that one run cannot show. `board` joins all of these into the `Board` that users see.

`console` and `mlperf` serve firmware that has no agent, and need only a port.
"""
