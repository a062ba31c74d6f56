"""What the commands draw on a terminal, or in a picture."""
