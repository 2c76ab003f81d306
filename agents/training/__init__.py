"""Training the DQN."""
