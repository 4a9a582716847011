"""How recover makes images: starts, losses and schedules."""
