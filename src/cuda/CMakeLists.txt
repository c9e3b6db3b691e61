# The layout and the planner are plain C++, so their tests need neither a GPU nor the toolkit.
target_sources(nybble_internal PRIVATE decode_model.cpp decode_planner.cpp layout.cpp plan.cpp plan_text.cpp)

if(NYBBLE_CUDA)
  target_sources(nybble_internal PRIVATE current_device.cpp decode.cu device.cpp plain.cu prepare.cu)
  target_link_libraries(nybble_internal PRIVATE CUDA::cudart_static)
else()
  target_sources(nybble_internal PRIVATE absent.cpp)
endif()
