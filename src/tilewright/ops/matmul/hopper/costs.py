"""The constants of `cost_model.py`, and with them the tilings on offer.

They are estimates, and have not been fitted to measured times. That is why this implementation must be asked for.
"""

from __future__ import annotations

from typing import NamedTuple

from .tiling import Tiling


class Cost(NamedTuple):
    """A tiling's times in nanoseconds."""

    step: int  # while the other multiprocessors idle
    crowding: int  # what a step takes besides when all work, since they share the L2 cache and a power limit
    tile: int  # besides its steps
    fixed: int  # for the launch, the first loads and the last stores


Table = dict[int | None, dict[Tiling, Cost]]  # by the most rows that a product has, or None for any number

BYTES_PER_NS = 4212  # of the device's memory
UNHIDDEN_PERCENT = 25  # of the lesser of the times for memory and for arithmetic
THREE_STAGES_PERCENT = 4  # by which a step is slower when a residual leaves room for only three stages
ACTIVATION_PS = 96  # picoseconds for each result
HIDDEN_ACTIVATION_PS = 11  # the same, beside the other consumer's products
# What it takes to add up split tiles.
SECOND_LAUNCH_NS = 1806
PART_NS = 71
PARTIAL_SUMS_PER_NS = 603

PLAIN: Table = {
    32: {
        Tiling(128, 32, swapped=True, step_bytes=256): Cost(419, 93, 181, 5044),
        Tiling(128, 16, swapped=True, step_bytes=256): Cost(370, 88, 145, 5069),
        Tiling(64, 32, consumers=1, swapped=True, step_bytes=256): Cost(254, 45, 178, 5008),
        Tiling(64, 16, consumers=1, swapped=True, step_bytes=256): Cost(211, 46, 188, 4950),
    },
    128: {
        Tiling(128, 128, ping_pong=True): Cost(337, 74, 225, 5101),
        Tiling(64, 64, consumers=1, step_bytes=256): Cost(332, 77, 138, 5120),
        Tiling(192, 96, consumers=3, swapped=True): Cost(367, 82, 568, 5110),
        Tiling(128, 64, swapped=True): Cost(249, 60, 236, 5077),
        Tiling(64, 32, consumers=1, swapped=True, step_bytes=256): Cost(256, 48, 161, 5000),
        Tiling(64, 16, consumers=1, swapped=True, step_bytes=256): Cost(217, 32, 114, 5057),
    },
    512: {
        Tiling(192, 160, consumers=3): Cost(533, 144, 935, 5057),
        Tiling(128, 192, ping_pong=True): Cost(450, 84, 304, 5024),
        Tiling(128, 160, ping_pong=True): Cost(381, 74, 259, 5055),
        Tiling(128, 128, ping_pong=True): Cost(335, 72, 172, 5149),
        Tiling(64, 96, consumers=1, step_bytes=256): Cost(430, 76, 291, 4999),
        Tiling(64, 64, consumers=1, step_bytes=256): Cost(334, 74, 269, 4926),
        Tiling(128, 224, swapped=True): Cost(522, 104, 766, 5152),
        Tiling(128, 160, swapped=True): Cost(378, 79, 572, 5086),
        Tiling(128, 80, swapped=True): Cost(267, 64, 309, 5110),
        Tiling(64, 32, consumers=1, swapped=True, step_bytes=256): Cost(256, 53, 187, 4952),
    },
    None: {
        Tiling(192, 192, consumers=3): Cost(659, 147, 1167, 4999),
        Tiling(192, 128, consumers=3): Cost(456, 78, 839, 4930),
        Tiling(128, 256): Cost(589, 126, 1122, 4925),
        Tiling(128, 192, ping_pong=True): Cost(439, 98, 400, 4952),
        Tiling(128, 160, ping_pong=True): Cost(381, 75, 348, 5006),
        Tiling(128, 128, ping_pong=True): Cost(332, 74, 287, 5051),
        Tiling(128, 96, ping_pong=True): Cost(289, 65, 250, 5035),
        Tiling(128, 288, swapped=True): Cost(666, 138, 1207, 4908),
        Tiling(128, 224, swapped=True): Cost(522, 106, 902, 4969),
        Tiling(128, 160, swapped=True): Cost(375, 83, 674, 5109),
        Tiling(64, 96, consumers=1, swapped=True, step_bytes=256): Cost(423, 86, 298, 5018),
        Tiling(64, 32, consumers=1, swapped=True, step_bytes=256): Cost(251, 55, 201, 4913),
    },
}
# For float8 whose sums are moved to float32 at each step.
PROMOTED: Table = {
    128: {
        Tiling(128, 128): Cost(326, 74, 498, 5135),
        Tiling(64, 64, consumers=1, step_bytes=256): Cost(340, 69, 179, 5096),
        Tiling(128, 64, swapped=True): Cost(253, 56, 306, 5067),
        Tiling(64, 32, consumers=1, swapped=True, step_bytes=256): Cost(255, 49, 198, 4974),
    },
    None: {
        Tiling(128, 256): Cost(589, 130, 996, 5039),
        Tiling(128, 192): Cost(424, 117, 725, 5190),
        Tiling(128, 128): Cost(323, 82, 612, 5069),
        Tiling(64, 128, consumers=1): Cost(239, 67, 359, 5038),
        Tiling(64, 64, consumers=1, step_bytes=256): Cost(339, 67, 224, 5051),
        Tiling(128, 160, swapped=True): Cost(384, 71, 724, 5003),
    },
}
# Each step of each accumulator must lie within one block of scales, and the factors cannot be swapped.
BLOCK_SCALED: Table = {
    128: {
        Tiling(128, 128): Cost(333, 76, 465, 5198),
        Tiling(64, 64, consumers=1): Cost(164, 45, 181, 5056),
        Tiling(64, 32, consumers=1): Cost(124, 32, 144, 5014),
    },
    None: {
        Tiling(256, 128): Cost(610, 103, 1028, 5070),
        Tiling(192, 128, consumers=3): Cost(441, 101, 763, 5048),
        Tiling(128, 128): Cost(338, 63, 606, 5065),
        Tiling(64, 128, consumers=1): Cost(248, 60, 351, 5007),
    },
}
