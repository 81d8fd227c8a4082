"""What we use of other libraries that they do not promise: one file for each library."""
