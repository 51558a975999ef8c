"""Pictures of what the method does, from the files that the scripts write."""
