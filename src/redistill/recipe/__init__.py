"""The typed recipe, and how it is read and saved. Nothing here imports torch."""
