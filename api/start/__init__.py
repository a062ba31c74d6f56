"""`skerry start`: a private instance on whatever a launcher has granted."""
