# Sized for a GPU with 16 GB: descent against the closed form on up to 30 million rows and 3,003 terms.
name: gpu
device: cuda
inference: false
check: true
data:
  synthetic: {function: friedman, inputs: 10, noise: 1.0}
sweep:
  data.synthetic.rows: [2e6, 3e7]
  model.degree: [3, 4, 5]
  solver: [descent, closed-form]
