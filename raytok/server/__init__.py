"""`raytok serve`: the routes, the guard before them, and the process around them."""
