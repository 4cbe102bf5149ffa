# For a hundred trials or more, on a cluster.
# `null` keeps the starting value, which by default is planned from the table's size.
autoencoder.weight_decay: [null, 0.05, 0.1, 0.25, 0.5, 1, 2, 4]
autoencoder.dropout: [null, 0, 0.05, 0.1, 0.2, 0.35]
autoencoder.steps: [null, 600, 1500, 4000]
autoencoder.memory: [256, 384, 512, 768]
autoencoder.width: [128, 256, 512]
autoencoder.embedding_size: [4, 8, 16, 24, 32, 64, 144]
autoencoder.kl_weight: [0.6, 0.95, 1.0]
autoencoder.learning_rate: [0.002, 0.004, 0.006, 0.01]
score.steps: [null, 5000, 12000, 30000]
score.batch_size: [128, 256, 512]
score.weight_decay: [0.02, 0.1, 0.3]
score.depth: {low: 1, high: 5}
score.blocks: {low: 1, high: 4}
score.width: [64, 128, 256, 512, 1024]
score.learning_rate: {low: 0.0003, high: 0.01, log: true}
