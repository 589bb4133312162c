"""A large job on the real rendezvous, with simulated pods that move no weights."""
