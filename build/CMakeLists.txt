cmake_minimum_required(VERSION 3.18)
project(jax_cutlass LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/include_folders.py"
  OUTPUT_VARIABLE include_folders
  OUTPUT_STRIP_TRAILING_WHITESPACE
  RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "The headers of XLA or CUDA are missing: see the message above.")
endif()

set(cuda "${CMAKE_CURRENT_SOURCE_DIR}/../cuda")
file(GLOB sources CONFIGURE_DEPENDS "${cuda}/ffi/*.cc")
nanobind_add_module(_ffi NOMINSIZE ${sources})
target_include_directories(_ffi SYSTEM PRIVATE ${include_folders})
target_compile_options(_ffi PRIVATE -Wall -Wextra)
target_link_libraries(_ffi PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS _ffi LIBRARY DESTINATION jax_cutlass)
install(DIRECTORY "${cuda}/include" DESTINATION jax_cutlass)
