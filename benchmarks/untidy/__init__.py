"""Work as real queues have it: thousands of different requests, on fragmented nodes."""
