epochs: 90
batch_size: 32
hydra:
  job:
    chdir: true
