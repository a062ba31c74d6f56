"""What the web page shows beyond the API: its map, its timeline, and more about a job."""
