"""One module a library: what its files tell of their preprocessing, norm and classes."""
