"""What a firmware image holds, how to compile one, and the boards and chips that it is built for.

`image.Image` is the way in. It gets its memory from `contents`, its symbols from `symbols`, and its core from
`architecture`, which has a subclass in each of `arm`, `riscv` and `avr`. DWARF is read lazily: `units` finds the
compilation unit that a question needs, and `dwarf`, `types`, `lines`, `scopes` and `unwind` answer it. `names` resolves
what users type. `abi` says where a function expects its arguments, and `conventions` and `packed` notice one that
expects them elsewhere.

`build` compiles an image with one of the `toolchains`, through `build_cache`. `boards` and `chips` read the folders
under `targets/`. Nothing here runs firmware.
"""
