"""Every workaround for JAX and its compiler. None of it knows what is being computed."""
