"""What the `faultbox` command does in the image, beyond what it does anywhere."""
