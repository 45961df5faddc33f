cmake_minimum_required(VERSION 3.18)

# Set by the build backend where the machine has no compiler, or to build for another machine.
set(RAYTOK_ZIG_TARGET "" CACHE STRING "Compile with the ziglang package, for this target")
if(RAYTOK_ZIG_TARGET)
  # CMake wants one executable for each tool, and zig's are subcommands.
  foreach(tool c++ ar ranlib)
    file(WRITE "${CMAKE_BINARY_DIR}/scripts/zig-${tool}"
         "#!/bin/sh\nexec \"${Python_EXECUTABLE}\" -m ziglang ${tool} \"$@\"\n")
    file(COPY "${CMAKE_BINARY_DIR}/scripts/zig-${tool}" DESTINATION "${CMAKE_BINARY_DIR}"
         FILE_PERMISSIONS OWNER_READ OWNER_EXECUTE)
  endforeach()
  set(CMAKE_CXX_COMPILER "${CMAKE_BINARY_DIR}/zig-c++")
  set(CMAKE_AR "${CMAKE_BINARY_DIR}/zig-ar" CACHE FILEPATH "")
  set(CMAKE_RANLIB "${CMAKE_BINARY_DIR}/zig-ranlib" CACHE FILEPATH "")
  # Unless told otherwise, zig uses every instruction of the machine that it runs on.
  set(CMAKE_CXX_FLAGS_INIT "-target ${RAYTOK_ZIG_TARGET} -mcpu=baseline")
  set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
endif()

project(raytok LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Threads REQUIRED)
# STABLE_ABI takes effect only with the last component, which `wheel.py-api=cp312` asks for.
find_package(Python 3.11 REQUIRED
             COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Without NOMINSIZE, nanobind compiles the module with -Os.
nanobind_add_module(_native NOMINSIZE STABLE_ABI NB_DOMAIN raytok module.cpp parking.cpp)
set_source_files_properties(parking.cpp PROPERTIES COMPILE_OPTIONS -fno-exceptions)
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION raytok/engines/native)
