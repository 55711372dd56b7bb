# The recipe of the textbooks: powers of standardised inputs, and plain mini-batch SGD with momentum.
# It does well on a cubic. Add model.degree=10 to see why the defaults are different.
name: textbook
data:
  synthetic: {function: cubic, rows: 2e4, noise: 0.5}
  validation: 0.2
model:
  degree: 3
  scaling: standard
train:
  optimizer: sgd
  precondition: none
  batch_size: 64
  momentum: 0.9
  epochs: 20
