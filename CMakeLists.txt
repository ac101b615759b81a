# Builds the FFI launcher. It needs jaxlib's headers and nothing of CUDA.
cmake_minimum_required(VERSION 3.18)
project(jaxfuse LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${JAXLIB_DIR}/include/xla/ffi/api/c_api.h")
  message(FATAL_ERROR "The launcher needs jaxlib's headers: install jaxlib before building.")
endif()

find_package(Threads REQUIRED)
add_library(jaxfuse_launcher MODULE jaxfuse/runtime/launcher/launcher.cc)
set_target_properties(jaxfuse_launcher PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_compile_features(jaxfuse_launcher PRIVATE cxx_std_17)
target_compile_options(jaxfuse_launcher PRIVATE -Wall -Wextra)
target_include_directories(jaxfuse_launcher SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(jaxfuse_launcher PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS jaxfuse_launcher LIBRARY DESTINATION jaxfuse/runtime)
