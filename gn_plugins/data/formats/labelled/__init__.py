"""Class folders, and lists of files with a label each."""
