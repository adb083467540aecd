"""The constants of `cost_model.py` and the tilings on offer, as benchmarks/matmul_fit.py writes them.

They are fitted to times on an NVIDIA H200, with its L2 cache emptied.
PS is picoseconds, and FS femtoseconds.
"""

from .tiling import Cost, Table

FS_PER_BYTE = 259  # of the device's memory
LATENCY_PS = 1_264_142  # from when a stage is freed until it is full, on a busy device
ELASTIC_LATENCY_PS = 317_216  # that a step of an elastic ring loses, over the square of the stages under way
STRADDLING_PERCENT = 32  # more, for loading the rows of a column-major matrix that straddle lines of the cache
STREAMING_FS_PER_BYTE = 29  # saved where the L2 cache drops a weight first, and so keeps what it held
STREAMING_PS = 3_080_307  # the most that this saves
PADDING_FS_PER_BYTE = 4_163  # of the rows past the end, which TMA is slow to fill with zeros
UNHIDDEN_128THS = 50  # of the lesser of a step's times for memory and for arithmetic
STORE_PS = 1_201_030  # for a helper to hand over its sums
STORE_FS_PER_SUM = 72_211
ADD_PS = 27_339  # for an owner to add one helper's sums
ADD_FS_PER_SUM = 51_719
SPLIT_PS = 330_846  # what splitting takes besides
ACTIVATION_FS_PER_SUM = 64_688  # for any activation but ReLU
ADDEND_FS_PER_SUM = 4_376
TURNS_PERCENT = 5  # of those two, which a consumer's turn does not hide from the other's

PLAIN = Table(
    costs={
        "128x128x128B_joined_elastic_swapped": Cost(83_000, 11_000, 112_000, 6_731_000, 1_531, 132, 5_217, 1_142),
        "128x128x128B_pingpong": Cost(271_000, 52_000, 99_000, 6_669_000),
        "128x128x128B_pingpong_elastic_swapped": Cost(83_000, 10_000, 153_000, 6_840_000, 1_555, 97, 900, 3_903),
        "128x256x128B_by2": Cost(555_000, 64_000, 579_000, 7_028_000),
        "128x256x128B_by2_elastic_swapped_2x1": Cost(72_000, 17_000, 138_000, 7_434_000, 1_624, 244, 4_058, 2_096),
        "128x256x128B_joined_elastic": Cost(39_000, 12_000, 434_000, 7_082_000, 1_749, 290, 4_245, 2_105),
        "128x256x128B_joined_elastic_swapped": Cost(73_000, 4_000, 335_000, 7_036_000, 1_649, 286, 4_423, 1_178),
        "192x192x128B_by3_elastic_swapped": Cost(119_000, 8_000, 352_000, 7_438_000, 2_207, 497, 4_740, 6_279),
        "64x128x128B_by1_elastic": Cost(84_000, 20_000, 144_000, 6_430_000, 479, 90, 1_922, 2_558),
        "64x128x128B_by1_elastic_swapped": Cost(71_000, 6_000, 129_000, 6_552_000, 463, 247, 4_318, 2_024),
        "64x16x256B_by1_swapped": Cost(160_000, 14_000, 229_000, 6_038_000),
        "64x256x128B_by1_elastic": Cost(52_000, 26_000, 70_000, 6_718_000, 860, 63, 3_397, 1_432),
        "64x32x256B_by1_swapped": Cost(168_000, 15_000, 248_000, 6_232_000),
        "64x64x256B_by1": Cost(211_000, 59_000, 289_000, 5_936_000),
    },
    bands={
        32: ("64x16x256B_by1_swapped", "64x32x256B_by1_swapped"),
        128: (
            "128x128x128B_joined_elastic_swapped",
            "64x128x128B_by1_elastic_swapped",
            "64x256x128B_by1_elastic",
            "64x32x256B_by1_swapped",
        ),
        512: (
            "128x128x128B_joined_elastic_swapped",
            "128x256x128B_joined_elastic",
            "128x256x128B_joined_elastic_swapped",
            "64x128x128B_by1_elastic",
            "64x128x128B_by1_elastic_swapped",
            "64x256x128B_by1_elastic",
        ),
        None: (
            "128x128x128B_pingpong",
            "128x128x128B_pingpong_elastic_swapped",
            "128x256x128B_by2",
            "128x256x128B_by2_elastic_swapped_2x1",
            "128x256x128B_joined_elastic_swapped",
            "192x192x128B_by3_elastic_swapped",
            "64x128x128B_by1_elastic_swapped",
        ),
    },
    small_weights={
        32: ("64x16x256B_by1_swapped",),
        None: (
            "128x128x128B_pingpong",
            "128x256x128B_joined_elastic_swapped",
            "64x128x128B_by1_elastic_swapped",
            "64x16x256B_by1_swapped",
            "64x64x256B_by1",
        ),
    },
)
PROMOTED = Table(
    costs={
        "128x128x128B_joined_elastic_swapped": Cost(96_000, 19_000, 131_000, 6_769_000, 1_330, 173, 5_446, 2_479),
        "128x256x128B_joined_elastic_swapped": Cost(67_000, 19_000, 160_000, 7_197_000, 1_829, 276, 5_576, 1_110),
        "128x32x256B_by2_swapped": Cost(321_000, 24_000, 371_000, 6_114_000),
        "192x128x128B_by3_elastic_1x2": Cost(58_000, 61_000, 540_000, 7_226_000, 2_312, 258, 3_167, 6_723),
        "192x128x128B_by3_elastic_swapped": Cost(125_000, 37_000, 370_000, 7_350_000, 1_980, 361, 3_954, 2_944),
        "64x128x128B_by1_elastic_swapped": Cost(67_000, 22_000, 166_000, 6_669_000, 596, 209, 3_870, 2_439),
        "64x16x256B_by1_swapped": Cost(147_000, 23_000, 238_000, 6_433_000),
    },
    bands={
        32: ("128x32x256B_by2_swapped", "64x16x256B_by1_swapped"),
        256: (
            "128x128x128B_joined_elastic_swapped",
            "128x32x256B_by2_swapped",
            "192x128x128B_by3_elastic_swapped",
            "64x128x128B_by1_elastic_swapped",
            "64x16x256B_by1_swapped",
        ),
        None: (
            "128x128x128B_joined_elastic_swapped",
            "128x256x128B_joined_elastic_swapped",
            "192x128x128B_by3_elastic_1x2",
            "192x128x128B_by3_elastic_swapped",
            "64x128x128B_by1_elastic_swapped",
        ),
    },
    small_weights={},
)
BLOCK_SCALED = Table(
    costs={
        "128x128x128B_by2": Cost(415_000, 28_000, 242_000, 7_143_000),
        "192x128x128B_by3": Cost(497_000, 44_000, 978_000, 7_180_000),
        "64x128x128B_by1": Cost(247_000, 20_000, 511_000, 7_620_000),
        "64x32x128B_by1": Cost(159_000, 14_000, 127_000, 6_845_000),
    },
    bands={None: ("128x128x128B_by2", "192x128x128B_by3", "64x128x128B_by1", "64x32x128B_by1")},
    small_weights={},
)
GATHERED = Table(
    costs={
        "128x128x128B_joined": Cost(274_000, 80_000, 508_000, 7_714_000),
        "128x192x128B_joined": Cost(416_000, 110_000, 1_699_000, 7_423_000),
        "128x64x128B_joined": Cost(227_000, 21_000, 210_000, 6_954_000),
        "192x128x128B_by3": Cost(432_000, 91_000, 503_000, 7_427_000),
        "64x128x128B_by1": Cost(182_000, 36_000, 229_000, 7_223_000),
        "64x32x128B_by1": Cost(159_000, 14_000, 132_000, 6_496_000),
        "64x64x128B_by1": Cost(167_000, 15_000, 241_000, 6_765_000),
    },
    bands={
        None: (
            "128x128x128B_joined",
            "128x192x128B_joined",
            "128x64x128B_joined",
            "192x128x128B_by3",
            "64x128x128B_by1",
            "64x32x128B_by1",
            "64x64x128B_by1",
        )
    },
    small_weights={},
)
