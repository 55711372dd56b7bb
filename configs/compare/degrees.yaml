# Underfitting and overfitting, on 30 noisy training rows of a sine.
# The training error falls with every degree. The errors on unseen rows fall, and then rise.
name: degrees
data:
  synthetic: {function: sine, rows: 300, noise: 0.2}
  validation: 0.9
sweep:
  model.degree: [0, 1, 2, 3, 5, 7, 9, 11, 13]
repeats: 5
