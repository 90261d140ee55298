"""Readers, decoders and loaders."""
