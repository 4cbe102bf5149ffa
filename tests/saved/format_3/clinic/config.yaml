preset: default
autoencoder: {steps: 24, epochs: null, batch_size: 64, learning_rate: 0.006, weight_decay: null, embedding_size: 4, width: 16, memory: 16, dropout: null, kl_weight: 0.95}
score: {steps: 24, epochs: null, batch_size: 64, learning_rate: 0.004, weight_decay: 0.1, depth: 2, blocks: 1, width: 16, time_embedding: 32}
gan:
  steps: null
  epochs: 1000.0
  batch_size: 1000
  learning_rate: 0.001
  weight_decay: 0.001
  blocks: 3
  discriminator_widths: [256, 128]
  discriminator_steps: 2
  gradient_penalty: 10.0
sampler: {method: probability-flow, steps: 2, signal_to_noise: 0.16}
partial_rows: 0.25
version: 1
seed: 0
drop: []
one_row_per_patient: false
max_minutes: null
holdout: 0.2
max_cells_in_memory: 200000000
privacy: {k: 5, pool_rare: true, clip_extremes: true, max_rows_per_patient: auto, tests: true, age_cap: null, date_precision: null}
compute: {workers: null, address: null, device: auto, log_directory: null}
