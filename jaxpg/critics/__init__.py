"""Compatible and fitted critics, and the natural gradient."""
