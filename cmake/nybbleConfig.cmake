include("${CMAKE_CURRENT_LIST_DIR}/nybbleTargets.cmake")
