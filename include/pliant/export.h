#pragma once

#define PLIANT_API __attribute__((visibility("default")))
