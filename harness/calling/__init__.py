"""Turn Python values into a function's registers, stack and buffers, and its results back into Python values.

A test describes its arguments with the classes of `values`. `binding` checks them against the function's signature and
takes them apart into the pieces of a `layout`, with `packing` for structs and `expressions` for names of variables. A
layout gives a `plan`, which is all that a target needs to make the call, and `rows` packs each batch for that plan.
`conditions` and `instances` derive other layouts from one. `variables` reads and writes memory outside any call.
"""
