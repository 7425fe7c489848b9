"""Explain a failure: from its input to the line of source that causes it. docs/why.md gives the method.

Checks call `entry`, which hands a failure to `disagreement`, `leftovers` or `slowness`. Each of those compares the
failing run with another:

1. `neighbours` finds a passing input next to the failing one, and `boundary` looks at what the output does there.
2. `tracer` traces both into `runs`, and `alignment` matches their instructions. `meanings` and `routines` give the
   `formulas` of what each instruction computes.
3. `walk` moves a `cursor` back from the wrong output. `arithmetic` takes it through each instruction, and `notebook`
   keeps the clues, which `findings` defines. Where the output makes no jump, `limits` looks for saturation instead.
4. `places` and `attribution` find a clue's line, and `wording` puts it into words.

`margins` uses the same traces to measure headroom, from the `reaches` of the instructions.
"""
