"""`raytok pack`: documents of ids, shuffled and laid into rows of one length."""
