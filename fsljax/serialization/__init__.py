"""The stored formats of models, classifiers, runs and checkpoints. `fsljax.migrations` upgrades earlier ones."""
