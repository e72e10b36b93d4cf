"""The commands: each turns parsed arguments into one call of the library, and prints what comes back."""
