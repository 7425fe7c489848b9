"""Agreement and budget checks, with their inputs and shrinking."""
