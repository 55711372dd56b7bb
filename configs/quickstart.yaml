# A noisy sine, fitted exactly by descent and checked against the closed form. It takes a few seconds.
name: quickstart
output: runs
seed: 0
device: auto
data:
  synthetic: {function: sine, rows: 1e5, inputs: 1, distribution: uniform, noise: 0.1, seed: 0}
  validation: 0.2
model:
  degree: 9
  scaling: orthonormal
train:
  optimizer: conjugate
check: auto
