"""Output folders: manifests, files that are whole or absent, and checkpoints."""
