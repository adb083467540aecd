# find_package(tilewright) defines tilewright::tilewright. Paths are relative, so the installation can move.
if(NOT TARGET tilewright::tilewright)
  get_filename_component(_tilewright_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(tilewright::tilewright SHARED IMPORTED)
  set_target_properties(tilewright::tilewright PROPERTIES
    IMPORTED_LOCATION "${_tilewright_prefix}/lib/libtilewright.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_tilewright_prefix}/include")
  unset(_tilewright_prefix)
endif()
