"""The checks that a test makes of a model, and all that runs them.

Each public check (`agreement`, `budget`, `statistics`, `cross_check`, `headroom`) validates its arguments, describes
what it requires as a `rule.Rule`, and hands that to `run.run_check`. A new check needs no more than this.

`run_check` makes a `trial.Trial`, which runs rows and judges them. The rows come from `given` (arrays and data sets)
or from `explore`, which chooses between a sweep, the guided `search` and a Hypothesis strategy (`drawn`). A row that
fails is made smaller by `shrink`, confirmed and described by `failure`, and traced to its line by `why`. If all rows
pass, `lifelike` runs a `sample` of them again as a chip that has been running for a week would meet them.
`leaks` and `ageing` reach further than those rows do.
"""
