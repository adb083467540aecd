"""The constants of `cost_model.py` and the tilings on offer, as benchmarks/matmul_fit.py writes them.

They are fitted to times on an NVIDIA H200, with its L2 cache emptied.
PS is picoseconds, and FS femtoseconds.
"""

from .tiling import Cost, Table

FS_PER_BYTE = 217  # of the device's memory
LATENCY_PS = 1_090_995  # from when a stage is freed until it is full, on a busy device
ELASTIC_LATENCY_PS = 307_429  # that a step of an elastic ring loses, over the square of the stages under way
SHARING_PERCENT = 9  # more, for streaming a weight that several programs read
STRADDLING_PERCENT = 31  # more, for loading the rows of a column-major matrix that straddle lines of the cache
STREAMING_FS_PER_BYTE = 17  # saved where the L2 cache drops a weight first, and so keeps what it held
STREAMING_PS = 1_734_871  # the most that this saves
PADDING_FS_PER_BYTE = 3_129  # of the rows past the end, which TMA is slow to fill with zeros
UNHIDDEN_128THS = 42  # of the lesser of a step's times for memory and for arithmetic
STORE_PS = 1_130_573  # for a helper to hand over its sums
STORE_FS_PER_SUM = 72_159
ADD_PS = 44_511  # for an owner to add one helper's sums
ADD_FS_PER_SUM = 50_092
SPLIT_PS = 351_606  # what splitting takes besides
ACTIVATION_FS_PER_SUM = 69_212  # for any activation but ReLU
ADDEND_FS_PER_SUM = 6_517
TURNS_PERCENT = 6  # of those two, which a consumer's turn does not hide from the other's

PLAIN = Table(
    costs={
        "128x128x128B_joined_elastic_swapped": Cost(66_000, 13_000, 242_000, 7_190_000, 1_551, 247, 5_275, 950),
        "128x128x128B_pingpong": Cost(272_000, 56_000, 220_000, 7_157_000),
        "128x128x128B_pingpong_elastic_swapped": Cost(61_000, 11_000, 318_000, 7_331_000, 1_686, 149, 756, 3_299),
        "128x256x128B_by2": Cost(543_000, 87_000, 756_000, 7_564_000),
        "128x256x128B_by2_elastic_swapped_2x1": Cost(66_000, 20_000, 152_000, 7_784_000, 1_528, 371, 5_087, 2_716),
        "128x256x128B_joined_elastic": Cost(29_000, 20_000, 439_000, 7_535_000, 1_709, 363, 5_343, 2_076),
        "128x256x128B_joined_elastic_swapped": Cost(55_000, 6_000, 679_000, 7_528_000, 1_687, 347, 3_760, 1_139),
        "192x192x128B_by3_elastic_swapped": Cost(77_000, 24_000, 869_000, 8_121_000, 2_335, 568, 2_903, 4_970),
        "64x128x128B_by1_elastic_swapped": Cost(55_000, 4_000, 227_000, 7_012_000, 570, 298, 3_940, 1_445),
        "64x16x256B_by1_swapped": Cost(152_000, 17_000, 349_000, 6_487_000),
        "64x256x128B_by1_elastic": Cost(40_000, 24_000, 87_000, 7_188_000, 823, 134, 3_777, 1_401),
        "64x32x256B_by1_swapped": Cost(164_000, 18_000, 310_000, 6_624_000),
        "64x64x256B_by1": Cost(191_000, 73_000, 369_000, 6_452_000),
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
            "192x192x128B_by3_elastic_swapped",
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
        "128x128x128B_joined_elastic_swapped": Cost(67_000, 25_000, 221_000, 7_242_000, 1_449, 238, 6_030, 1_875),
        "128x256x128B_joined_elastic_swapped": Cost(50_000, 22_000, 222_000, 7_638_000, 1_830, 348, 6_518, 1_186),
        "128x32x256B_by2_swapped": Cost(309_000, 33_000, 554_000, 6_492_000),
        "192x128x128B_by3_elastic_1x2": Cost(45_000, 67_000, 624_000, 7_666_000, 2_380, 264, 4_114, 6_213),
        "192x128x128B_by3_elastic_swapped": Cost(66_000, 53_000, 720_000, 7_964_000, 2_237, 461, 2_860, 2_198),
        "64x128x128B_by1_elastic_swapped": Cost(54_000, 17_000, 254_000, 7_034_000, 670, 237, 3_414, 2_990),
        "64x16x256B_by1_swapped": Cost(141_000, 22_000, 339_000, 6_846_000),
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
        "128x128x128B_by2": Cost(410_000, 31_000, 263_000, 7_692_000),
        "192x128x128B_by3": Cost(486_000, 54_000, 991_000, 7_745_000),
        "64x128x128B_by1": Cost(235_000, 21_000, 574_000, 8_327_000),
        "64x64x128B_by1": Cost(169_000, 17_000, 248_000, 8_124_000),
    },
    bands={None: ("128x128x128B_by2", "192x128x128B_by3", "64x128x128B_by1", "64x64x128B_by1")},
    small_weights={},
)
GATHERED = Table(
    costs={
        "128x128x128B_joined": Cost(269_000, 84_000, 511_000, 7_642_000),
        "128x192x128B_joined": Cost(409_000, 116_000, 1_721_000, 7_341_000),
        "128x64x128B_joined": Cost(224_000, 21_000, 238_000, 6_979_000),
        "192x128x128B_by3": Cost(425_000, 97_000, 532_000, 7_357_000),
        "64x128x128B_by1": Cost(179_000, 36_000, 269_000, 7_241_000),
        "64x32x128B_by1": Cost(146_000, 13_000, 199_000, 6_854_000),
        "64x64x128B_by1": Cost(164_000, 10_000, 268_000, 6_814_000),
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
