"""Images in, pixels out: sources, the cache, plans and rendering."""
