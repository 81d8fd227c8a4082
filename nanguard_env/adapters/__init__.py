"""Each adapter translates one library's calls for a guard, and is loaded only when used."""
