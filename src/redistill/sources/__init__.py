"""Where labelled images come from, and how real ones are split into training and validation."""
