"""The command line: arguments, upstream's flags and printing."""
