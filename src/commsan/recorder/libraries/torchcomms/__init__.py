"""TorchComms: its communicators, their calls, and the meshes that are made of them."""
