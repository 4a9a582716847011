"""Networks, their weights, and the frozen teacher."""
