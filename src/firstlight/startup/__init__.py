"""The start plan: source, devices, memory and kernels, settled before a weight is read."""
