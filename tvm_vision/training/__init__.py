"""Training Haar cascades. `api.training.train_cascade` puts these parts together."""
