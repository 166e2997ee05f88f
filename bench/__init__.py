"""The benchmark. Run `python3 -m bench --help` in the repository's root."""
