// nybble's C++ API: inline owners and exceptions over the C API, whose headers say what each call promises.
#pragma once

#include <nybble/checkpoint.hpp>
#include <nybble/device.hpp>
#include <nybble/experts.hpp>
#include <nybble/matmul.hpp>
#include <nybble/matrix.hpp>
#include <nybble/norm.hpp>
#include <nybble/packed.hpp>
#include <nybble/types.hpp>
