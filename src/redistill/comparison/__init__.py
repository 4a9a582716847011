"""Tables of students: `compare` and `evaluate`, which plan, run and sum up their trials with the same code."""
