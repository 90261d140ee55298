"""What the files of other libraries tell of their preprocessing, norm and classes: one module a library."""
