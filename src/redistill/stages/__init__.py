"""The four stages. Each plans a job from the recipe and from what the stages before it make, and then runs it."""
