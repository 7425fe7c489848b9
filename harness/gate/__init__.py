"""The release gate: measure what a test run does with firmware, judge it against a baseline, and report on it.

Measuring. `recorder` hears everything that tests do with a target. It gives each check, and each model that a test
runs itself, to a `watch`, and plain calls and reads to `plain`. Both add up the figures that `metrics` defines, and
make an entry of them. `record` defines entries, and `storage` reads and writes the files that hold them.

Judging. `comparing` has the rules for one entry, and `judgement` applies them to a whole run. `old_image` settles
whether a search that found something worse was only luckier. `ratchet` moves a baseline that a release has passed.

Reporting. `outcome` ends a run: it judges, prints the `summary`, writes the HTML `report` and saves the baseline.
`table` is the closing table of every pytest run, with or without a baseline.
"""
