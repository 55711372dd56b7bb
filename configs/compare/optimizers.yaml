# Optimisers and batch sizes, each asked for the exact answer within 20 epochs.
# Mini-batches come close, and stay there. Conjugate directions, which size their own batches, arrive.
name: optimizers
data:
  synthetic: {function: friedman, rows: 1e5, noise: 1.0}
  validation: 0.2
model:
  degree: 4
train:
  epochs: 20
  tolerance: 1e-6
sweep:
  train:
    - {optimizer: conjugate}
    - {optimizer: sgd, batch_size: 128}
    - {optimizer: sgd, batch_size: 1024}
    - {optimizer: sgd, batch_size: 16384}
    - {optimizer: adam, batch_size: 128}
    - {optimizer: adam, batch_size: 1024}
    - {optimizer: adam, batch_size: 16384}
