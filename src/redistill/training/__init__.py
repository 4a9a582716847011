"""The loop that trains a network, shared by squeeze and train."""
