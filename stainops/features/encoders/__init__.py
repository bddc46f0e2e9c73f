"""Encoders: finding the model that a name stands for, and running it on tiles."""
