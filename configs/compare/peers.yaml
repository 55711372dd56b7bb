# polytorch beside other libraries, on the same rows. One that is not installed is skipped.
name: peers
device: cpu
inference: false
data:
  synthetic: {function: friedman, rows: 2e5, inputs: 8, noise: 1.0}
model:
  degree: 3
sweep:
  solver: [descent, closed-form, normal-equations, numpy, sklearn, sklearn-ridge, torch-lstsq, torch-adam]
