"""What stages share: the `Splits` that they read, and the `RunContext` that runs them."""
