"""What is done with finished outputs: inspect, verify, compress and evaluate."""
