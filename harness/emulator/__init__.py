"""The target that runs firmware in Unicorn."""
