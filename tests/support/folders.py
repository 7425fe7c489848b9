"""Where the tests find the repository and their C sources."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).with_name("sources")
PLANTED = Path(__file__).with_name("planted")
