// Built without exceptions. The handler then runs with no help from the C++ library's unwinder,
// which cannot follow `pthread_exit` if it is not GCC's.
#include "parking.h"

#include <pthread.h>
#include <unistd.h>

namespace raytok {

void call_or_park(void (*function)(void*), void* argument) {
  const auto park = [](void* /*unused*/) {
    while (true) pause();
  };
  pthread_cleanup_push(park, nullptr);
  function(argument);
  pthread_cleanup_pop(0);
}

}  // namespace raytok
