"""What `skerry doctor` looks at. Nothing here changes the machine."""
