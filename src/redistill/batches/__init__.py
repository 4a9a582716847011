"""From images to batches: which images, crops and mixes a batch has, and how it is drawn and fetched."""
