"""Explain a failure: from its input to the line of source that causes it. docs/why.md gives the method."""
