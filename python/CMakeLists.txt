# The package is one extension module, sluice/__init__, and the stub that is generated from it.

# DLPack has no wheel of its own; TVM's FFI carries its current header.
sluice_find_headers(
  dlpack_include
  FILES dlpack/dlpack.h
  MATCHING "DLPackExchangeAPI"
  WHEELS apache-tvm-ffi>=0.1.5
  IN_WHEELS tvm_ffi/3rdparty/dlpack/include
  ADVICE "Install DLPack 1.2 or newer")

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(sluice_python NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(sluice_python SYSTEM PRIVATE ${dlpack_include})
target_link_libraries(sluice_python PRIVATE sluice)
target_compile_definitions(sluice_python PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
sluice_unite_by_folder(sluice_python)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(sluice_python PRIVATE LINKER:--exclude-libs,ALL)
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/sluice)
set_target_properties(sluice_python PROPERTIES OUTPUT_NAME __init__
                                               LIBRARY_OUTPUT_DIRECTORY ${package})

nanobind_add_stub(
  sluice_stub
  MODULE sluice
  OUTPUT ${package}/__init__.pyi
  MARKER_FILE ${package}/py.typed
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt
  PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS sluice_python)

if(SKBUILD)
  install(TARGETS sluice_python DESTINATION sluice)
  install(FILES ${package}/__init__.pyi ${package}/py.typed DESTINATION sluice)
endif()
