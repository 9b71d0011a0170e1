"""From the images in a conversation to tiles for the vision tower. It imports no JAX."""
