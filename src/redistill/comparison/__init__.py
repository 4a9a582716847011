"""Tables of students, over settings and seeds, beside their baselines.

`varying`, `finished` and `evaluation` are the commands. `grid` plans and runs their students, `baselines` gives the
baselines' recipes, `figures` computes a row, and `worth` judges the rows against real data. `tables`, `plots` and
`curves` write them out.
"""
