# The paper's convolutional UNet, around the values that it reports. It needs GPUs.
preset: paper
autoencoder.embedding_size: [64, 100, 144, 256]
score.depth: [2, 3, 4]
score.blocks: [1, 2, 3]
score.width: [32, 64, 128]
score.time_embedding: [128, 256, 512]
score.learning_rate: {low: 0.0001, high: 0.002, log: true}
score.epochs: [100, 200, 400]
score.weight_decay: [0, 0.01, 0.1]
