"""One self-contained HTML page about any number of runs."""
