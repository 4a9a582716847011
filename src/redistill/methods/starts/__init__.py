"""Where recover's images start. Each start takes a `Group`, and gives its normalised images."""
