# ImageNet-1K at IPC 10 with CDA's crop curriculum. Set data.val. Not yet measured by us.
base: imagenet1k-sre2l
recover:
  method: cda
