"""From batch keys to batches on the device, through the fetcher."""
