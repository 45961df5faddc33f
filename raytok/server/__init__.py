"""`raytok serve`: the routes, the limits before them, and the process around them."""
