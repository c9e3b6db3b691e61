/* nybble's C API, which is also its binary interface. See types.h for the conventions that all of it follows. */
#pragma once

#include <nybble/checkpoint.h>
#include <nybble/device.h>
#include <nybble/experts.h>
#include <nybble/matmul.h>
#include <nybble/matrix.h>
#include <nybble/norm.h>
#include <nybble/packed.h>
#include <nybble/types.h>
