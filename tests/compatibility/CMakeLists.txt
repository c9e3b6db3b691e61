# 0.1.0/ holds that release's C headers, unchanged. The program sees only those, and is linked to today's library.
add_executable(released_program released_program.c)
target_include_directories(released_program BEFORE PRIVATE 0.1.0)
target_link_libraries(released_program PRIVATE $<LINK_ONLY:nybble::nybble>)
add_test(NAME Compatibility.AProgramOfTheFirstReleaseRuns COMMAND released_program)
