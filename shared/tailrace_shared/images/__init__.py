"""What gateways and engines both know of images."""
