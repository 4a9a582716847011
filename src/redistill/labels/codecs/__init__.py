"""How a batch's logits become bytes.

Every codec spends a fixed number of bits on a view, so budgets are kept exactly.
"""
