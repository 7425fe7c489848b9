"""What a pytest run reports about its models."""
