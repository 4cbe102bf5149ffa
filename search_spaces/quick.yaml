# The default space, for 12 to 50 trials. A name is a path in the config.
# `null` keeps the starting value, which by default is planned from the table's size.
autoencoder.weight_decay: [null, 0.5, 4]
autoencoder.dropout: [null, 0.2]
autoencoder.steps: [null, 600]
autoencoder.memory: [256, 384]
autoencoder.embedding_size: [4, 8, 16]
score.steps: [null, 5000]
score.depth: [1, 2, 3]
score.blocks: [1, 2]
