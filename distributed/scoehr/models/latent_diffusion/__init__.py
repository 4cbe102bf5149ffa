"""The default model: a variational autoencoder with an autoregressive decoder, and a latent diffusion."""
