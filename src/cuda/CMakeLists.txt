target_sources(nybble_internal PRIVATE absent.cpp)
