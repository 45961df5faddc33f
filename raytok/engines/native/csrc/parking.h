// Keeps a thread's stack from being unwound.
#pragma once

namespace raytok {

// Calls the function. If that ends the thread, the thread sleeps for good instead.
void call_or_park(void (*function)(void*), void* argument);

}  // namespace raytok
