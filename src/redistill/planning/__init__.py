"""What a command will do, decided and checked as a whole before any work."""
