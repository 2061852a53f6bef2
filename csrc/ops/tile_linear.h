// A product with BF16 weights on AMX tiles. A strip of packed weights is already in a tile's order. A lone row takes
// this path too, since tiles round their sums differently from vectors.
#pragma once

class TileProduct {
 public:
  static constexpr bool KEEPS_INPUTS = false;

  struct Scratch {
    alignas(64) float sums[2 * TILE_SIDE][PANEL];
    alignas(64) uint8_t last_weights[TILE_SIDE * PITCH];  // filled up with zeros, where the depth ends inside a tile
    void forget_inputs() {}
  };

  TileProduct(const FlLinear& op, int64_t rows, int threads, const StagedInputs& inputs)
      : op_(op), inputs_(inputs), tasks_(op.projection, rows, threads, 2 * TILE_SIDE, 2, 2) {}

  int64_t tasks() const { return tasks_.count(); }
  size_t scratch_bytes() const { return sizeof(Scratch); }

  void run(int64_t task, Scratch& scratch) const {
    const Patch own = tasks_.patch(task);
    const int64_t depth = op_.projection.matrix.depth, whole = depth / STEP * STEP, within = own.first_strip % PANEL_STRIPS;
    const uint8_t* weights = op_.projection.matrix.codes + panel_bytes<Bf16Weights>(own.first_strip / PANEL_STRIPS * depth);
    if (whole < depth) {
      __builtin_memset(scratch.last_weights, 0, sizeof scratch.last_weights);
      __builtin_memcpy(scratch.last_weights, weights + panel_bytes<Bf16Weights>(whole), panel_bytes<Bf16Weights>(depth - whole));
    }
    shape_tiles_for(64);
    for (int64_t row = 0; row < own.rows; row += 2 * TILE_SIDE) {
      const Patch patch{own.first_row + row, smaller(2 * TILE_SIDE, own.rows - row), own.first_strip, own.strips};
      for (int64_t strip = 0; strip < own.strips; strip += 2) {
        clear_tile<0>(), clear_tile<1>(), clear_tile<2>(), clear_tile<3>();
        for (int64_t at = 0; at < depth; at += STEP) {
          const uint8_t* lines = (at < whole ? weights + panel_bytes<Bf16Weights>(at) : scratch.last_weights) + (within + strip) * LINE;
          for (int line = 0; row == 0 && line < 2 * TILE_SIDE; ++line) prefetch(address_of(lines) + (2 * TILE_SIDE + line / 2) * PITCH + line % 2 * LINE);
          add_step(inputs_.codes(patch.first_row, at) + at % CHUNK * sizeof(Bf16), lines, patch.rows > TILE_SIDE);
        }
        float *upper = scratch.sums[0] + strip * FL_STRIP, *lower = upper + TILE_SIDE * PANEL;
        store_tile<0>(upper, PITCH), store_tile<1>(upper + FL_STRIP, PITCH), store_tile<2>(lower, PITCH), store_tile<3>(lower + FL_STRIP, PITCH);
      }
      write_outputs(op_, patch, scratch.sums[0]);
    }
  }

 private:
  static constexpr int STEP = 32, ROW_BYTES = CHUNK * sizeof(Bf16);

  static INLINE void add_step(const uint8_t* inputs, const uint8_t* weights, bool is_tall) {
    load_tile<4>(inputs, ROW_BYTES), load_tile<6>(weights, PITCH), load_tile<7>(weights + LINE, PITCH);
    add_bf16_tiles<0, 4, 6>(), add_bf16_tiles<1, 4, 7>();
    if (!is_tall) return;
    load_tile<5>(inputs + TILE_SIDE * ROW_BYTES, ROW_BYTES);
    add_bf16_tiles<2, 5, 6>(), add_bf16_tiles<3, 5, 7>();
  }

  const FlLinear& op_;
  const StagedInputs inputs_;
  const Tasks tasks_;
};
