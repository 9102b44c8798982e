"""Every workaround for JAX and its compiler. None of it knows what is being computed."""

import jax

# Inside `with tuned(False)`, those that only serve speed are plain JAX. A test compares the two.
tuned = jax.make_user_context(True)
