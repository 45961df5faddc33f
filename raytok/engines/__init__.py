"""Three ways from text to ids, behind one interface, and the cascade that joins them."""
