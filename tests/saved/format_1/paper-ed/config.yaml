preset: paper-ed
autoencoder: {steps: 24, epochs: 20.0, batch_size: 256, learning_rate: 0.001, weight_decay: 0.0001, embedding_size: 16, width: 128, memory: 384, dropout: null, kl_weight: 0.95}
score: {steps: 24, epochs: 200.0, batch_size: 64, learning_rate: 0.001, weight_decay: 0.0, depth: 2, blocks: 1, width: 8, time_embedding: 8}
gan:
  steps: 24
  epochs: 1000.0
  batch_size: 64
  learning_rate: 0.001
  weight_decay: 0.001
  blocks: 3
  discriminator_widths: [256, 128]
  discriminator_steps: 2
  gradient_penalty: 10.0
sampler: {method: euler-maruyama, steps: 4, signal_to_noise: 0.16}
partial_rows: 0.25
version: 1
seed: 0
drop: []
one_row_per_patient: false
max_minutes: null
holdout: 0.2
max_cells_in_memory: 200000000
privacy: {k: 5, pool_rare: true, clip_extremes: true, max_rows_per_patient: 20, tests: true}
