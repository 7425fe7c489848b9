"""GDB's remote protocol. Nothing here knows of the emulator or of boards.

`packets` carries requests and replies over a socket. On top of it, `server` lets GDB debug any `Debuggee`, such as the
emulator, and `client` drives the server of a debug probe.
"""
