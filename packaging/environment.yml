# What the wheel is built with. Its oldest glibc and its oldest NVIDIA driver follow from the sysroot and from CUDA.
channels: [conda-forge]
dependencies:
  - sysroot_linux-64=2.28
  - gxx_linux-64=13
  - cuda-nvcc=12.9
  - cuda-cudart-static=12.9
  - cmake
  - ninja
  - patchelf
  - 7zip
  - fmt=12.2
  - nlohmann_json=3.12
  - cli11=2.7
  - opencl-headers
  - python=3.12
  - pip
  - pip:
      - auditwheel==6.8.2
      - build
      - nanobind==3.1.0
      - scikit-build-core
      - wheel
