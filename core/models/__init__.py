"""The networks: backbones, classifier heads, SimNet and its discriminator."""
