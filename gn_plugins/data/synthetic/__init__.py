"""Generated data: Shapeset's pictures, scenes and moving shapes."""
