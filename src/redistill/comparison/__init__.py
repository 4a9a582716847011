"""Tables of students, over settings and seeds, beside their baselines.

`varying`, `finished` and `evaluation` are the commands. `grid` plans and runs their students, `baselines` gives the
baselines' recipes, `figures` computes a row, and `tables` writes the rows.
"""
