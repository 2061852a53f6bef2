// AMX's eight tile registers.
#pragma once

constexpr int TILE_SIDE = 16;  // a full tile has this many rows of 64 bytes

struct alignas(64) TileShapes {
  uint8_t palette = 1, first_row = 0, unused[14] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};

#ifdef AMX_STAND_INS
#include "stand_ins.h"
#else
#include "instructions.h"
#endif

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
INLINE void shape_tiles_for(int64_t input_bytes) {
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.bytes[tile] = static_cast<uint16_t>(tile == 4 || tile == 5 ? input_bytes : 64);
    shapes.rows[tile] = static_cast<uint8_t>(tile >= 6 ? input_bytes / 4 : TILE_SIDE);
  }
  shape_tiles(shapes);
}
