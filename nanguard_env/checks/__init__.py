"""What a fault is, and finding one."""
