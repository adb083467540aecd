# find_package(tilewright) defines tilewright::tilewright and tilewright_add_bundle. Paths are relative, so the
# installation can move.
if(NOT TARGET tilewright::tilewright)
  get_filename_component(_tilewright_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(tilewright::tilewright SHARED IMPORTED)
  set_target_properties(tilewright::tilewright PROPERTIES
    IMPORTED_LOCATION "${_tilewright_prefix}/lib/libtilewright.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_tilewright_prefix}/include")
  unset(_tilewright_prefix)
endif()

# tilewright_add_bundle(<name> SOURCE <file> [TARGETS ...] [FUNCTIONS ...] [TUNING ...] [DEPENDS ...] [EMBED])
#
# Runs `tilewright build` to make <name>.twb and <name>.h in the current binary folder. Link <name> to get the header
# and the runtime. DEPENDS lists the files that SOURCE imports. TILEWRIGHT_COMMAND is the command to run.
function(tilewright_add_bundle name)
  cmake_parse_arguments(PARSE_ARGV 1 given "EMBED" "SOURCE" "TARGETS;FUNCTIONS;TUNING;DEPENDS")
  if(NOT given_SOURCE OR given_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "tilewright_add_bundle takes a name, then SOURCE <file>, and optionally TARGETS, FUNCTIONS, "
                        "TUNING, DEPENDS and EMBED. It was given: ${ARGV}")
  endif()
  # find_program would take a command with arguments, such as "python;-m;tilewright", for a list of paths.
  if(NOT TILEWRIGHT_COMMAND)
    find_program(TILEWRIGHT_COMMAND tilewright DOC "The command that builds bundles")
  endif()
  if(NOT TILEWRIGHT_COMMAND)
    message(FATAL_ERROR "The command tilewright was not found. Put it on PATH, or set TILEWRIGHT_COMMAND.")
  endif()

  set(stem "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  list(TRANSFORM given_TARGETS PREPEND "--target=")
  list(TRANSFORM given_FUNCTIONS PREPEND "--function=")
  list(TRANSFORM given_TUNING PREPEND "--tuning=" OUTPUT_VARIABLE options)
  if(given_EMBED)
    list(APPEND options --embed)
  endif()
  add_custom_command(
    OUTPUT "${stem}.twb" "${stem}.h"
    COMMAND ${TILEWRIGHT_COMMAND} build "${given_SOURCE}" "--output=${stem}.twb" "--header=${stem}.h"
            ${given_TARGETS} ${given_FUNCTIONS} ${options}
    DEPENDS "${given_SOURCE}" ${given_TUNING} ${given_DEPENDS}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Building the bundle ${name}.twb"
    VERBATIM)
  add_custom_target(${name}_bundle ALL DEPENDS "${stem}.twb" "${stem}.h")
  add_library(${name} INTERFACE)
  add_dependencies(${name} ${name}_bundle)
  target_include_directories(${name} INTERFACE "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_libraries(${name} INTERFACE tilewright::tilewright)
endfunction()
