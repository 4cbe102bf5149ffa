"""Settings for a model that trains in a second, for tests of everything but its quality."""

TINY = {
    "autoencoder": {"steps": 24, "width": 16, "memory": 16, "embedding_size": 4, "batch_size": 64},
    "score": {"steps": 24, "width": 16, "batch_size": 64},
    "sampler": {"steps": 2},
}
