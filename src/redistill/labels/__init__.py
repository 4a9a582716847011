"""The label store: the plan and the teacher's logits for every batch, in shards, under a codec."""
