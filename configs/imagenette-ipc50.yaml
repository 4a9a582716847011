# Imagenette at IPC 50. Not yet measured by us.
base: imagenette
recover:
  ipc: 50
