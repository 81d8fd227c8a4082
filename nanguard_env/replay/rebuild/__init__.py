"""Getting hold of an env: from what the user names, or from what an incident file names."""
