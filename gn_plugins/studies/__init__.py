"""The studies: what each compares, and its tables and plots. engine.study runs them."""
