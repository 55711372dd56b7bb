# Fifty million rows of eight inputs: 3.6 GB that are never in memory at once. It takes a GPU if there is one.
name: large
device: auto
data:
  synthetic: {function: friedman, rows: 5e7, inputs: 8, noise: 1.0}
  validation: 0.01
model:
  degree: 4
check: auto
