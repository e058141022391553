lr: 1
