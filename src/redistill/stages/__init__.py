"""The four stages. Each is an object with a `step`, which only computes. `engine/` drives it, and `jobs/` stores it."""
