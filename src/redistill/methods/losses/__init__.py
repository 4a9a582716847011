"""What recover minimises. Each loss takes a `Group`, and gives a function of its views."""
