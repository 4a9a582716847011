"""How a batch's logits become bytes.

Every codec spends a fixed number of bits on a view, so budgets are kept exactly. To add one, subclass `base.Codec`,
list it in `choosing.CODECS`, and add its name to the recipe's `relabel.codec`.
"""
