"""What crosses a socket: limits, failures and documents."""
