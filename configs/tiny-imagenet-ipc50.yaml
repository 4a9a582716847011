# Tiny-ImageNet at IPC 50, with SRe2L's recover settings and our own student
# data: Stanford CS231n's tiny-imagenet-200.zip. Set data.train and data.val to its train and val folders.
# paper: SRe2L, 2023: 41.1 % at IPC 50 (theirs), with another student
# ours: not measured
# The student departs from SRe2L's: it takes AdamW, batch 64, 300 epochs and CutMix. tiny-imagenet-sre2l has SRe2L's.
base: tiny-imagenet
recover:
  ipc: 50
