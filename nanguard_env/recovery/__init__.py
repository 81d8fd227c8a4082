"""What is done about a fault: the state that it needs, the rules, counts and messages."""
