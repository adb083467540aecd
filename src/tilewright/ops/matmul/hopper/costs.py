"""The constants of `cost_model.py` and the tilings on offer, as benchmarks/matmul_fit.py writes them.

They are fitted to times on an NVIDIA H200, with its L2 cache emptied.
The two STREAMING constants were measured apart. The 192x192 tiling was timed with fewer stages, and has a margin.
PS is picoseconds, and FS femtoseconds.
"""

from .tiling import Cost, Table

FS_PER_BYTE = 214  # of the device's memory
LATENCY_PS = 1_200_000  # from when a stage is freed until it is full, on a busy device
ELASTIC_LATENCY_PS = 804_336  # that a step of an elastic ring loses, over the square of the stages under way
ARRIVING_FS_PER_BYTE = 7000
SHARING_PERCENT = 20
STRADDLING_PERCENT = 83  # more, for loading the rows of a column-major matrix that straddle lines of the cache
STREAMING_FS_PER_BYTE = 28  # saved where the L2 cache drops a weight first, and so keeps what it held
STREAMING_PS = 2_500_000  # the most that this saves
PADDING_FS_PER_BYTE = 4_905  # of the rows past the end, which TMA is slow to fill with zeros
UNHIDDEN_128THS = 48  # of the lesser of a step's times for memory and for arithmetic
STORE_PS = 969_703  # for a helper to hand over its sums
STORE_FS_PER_SUM = 69_833
ADD_PS = 71_125  # for an owner to add one helper's sums
ADD_FS_PER_SUM = 36_991
SPLIT_PS = 243_176  # what splitting takes besides
ACTIVATION_FS_PER_SUM = 62_086  # for any activation but ReLU
ADDEND_FS_PER_SUM = 38_375
TURNS_PERCENT = 36  # of those two, which a consumer's turn does not hide from the other's

PLAIN = Table(
    costs={
        "128x128x128B_by2_elastic_swapped": Cost(121_000, 59_000, 76_000, 6_834_000, 702, 133, 2_560, 2_296),
        "128x128x128B_pingpong": Cost(206_000, 115_000, 292_000, 6_836_000),
        "128x256x128B_by2": Cost(509_000, 80_000, 640_000, 7_350_000),
        "128x256x128B_by2_elastic": Cost(70_000, 50_000, 238_000, 7_472_000, 1_081, 276, 2_642, 2_383),
        "128x256x128B_by2_elastic_swapped": Cost(145_000, 10_000, 47_000, 7_384_000, 945, 264, 3_636, 1_283),
        "128x288x128B_by2_swapped": Cost(612_000, 51_000, 1_224_000, 7_580_000),
        "192x192x128B_by3_elastic_swapped": Cost(215_000, 14_000, 415_000, 7_583_000, 1_472, 147, 4_362, 6_484),
        "64x128x128B_by1": Cost(121_000, 70_000, 289_000, 6_683_000),
        "64x128x128B_by1_elastic": Cost(88_000, 29_000, 106_000, 6_869_000, 274, 182, 2_450, 1_450),
        "64x128x128B_by1_elastic_swapped": Cost(87_000, 31_000, 87_000, 6_904_000, 288, 203, 2_301, 1_164),
        "64x16x256B_by1_swapped": Cost(115_000, 118_000, 260_000, 6_245_000),
        "64x256x128B_by1_elastic": Cost(90_000, 15_000, 113_000, 7_072_000, 413, 275, 919, 2_201),
        "64x256x128B_by1_elastic_swapped": Cost(101_000, 19_000, 56_000, 7_196_000, 376, 219, 2_148, 971),
        "64x32x256B_by1_swapped": Cost(111_000, 128_000, 159_000, 6_420_000),
        "64x64x256B_by1": Cost(164_000, 91_000, 245_000, 6_305_000),
    },
    bands={
        32: ("64x16x256B_by1_swapped", "64x32x256B_by1_swapped"),
        128: (
            "128x128x128B_by2_elastic_swapped",
            "64x128x128B_by1_elastic_swapped",
            "64x256x128B_by1_elastic",
            "64x64x256B_by1",
        ),
        512: (
            "128x128x128B_by2_elastic_swapped",
            "128x256x128B_by2_elastic",
            "128x256x128B_by2_elastic_swapped",
            "192x192x128B_by3_elastic_swapped",
            "64x128x128B_by1_elastic",
            "64x256x128B_by1_elastic_swapped",
        ),
        None: (
            "128x128x128B_by2_elastic_swapped",
            "128x256x128B_by2",
            "128x256x128B_by2_elastic",
            "128x256x128B_by2_elastic_swapped",
            "128x288x128B_by2_swapped",
            "192x192x128B_by3_elastic_swapped",
            "64x128x128B_by1_elastic",
        ),
    },
    small_weights={
        32: ("64x16x256B_by1_swapped",),
        None: (
            "128x128x128B_pingpong",
            "128x256x128B_by2_elastic_swapped",
            "64x128x128B_by1",
            "64x16x256B_by1_swapped",
            "64x64x256B_by1",
        ),
    },
)
PROMOTED = Table(
    costs={
        "128x128x128B_by2_elastic_swapped": Cost(156_000, 40_000, 307_000, 7_477_000, 922, 220, 2_993, 1_749),
        "128x256x128B_by2": Cost(439_000, 158_000, 1_396_000, 7_577_000),
        "128x32x256B_by2_swapped": Cost(204_000, 206_000, 629_000, 6_798_000),
        "192x128x128B_by3_elastic": Cost(177_000, 33_000, 222_000, 7_115_000, 944, 213, 6_219, 6_579),
        "192x128x128B_by3_elastic_swapped": Cost(216_000, 33_000, 256_000, 7_558_000, 776, 145, 4_678, 3_281),
        "64x16x256B_by1_swapped": Cost(126_000, 116_000, 244_000, 6_628_000),
        "64x64x256B_by1": Cost(181_000, 63_000, 368_000, 6_884_000),
    },
    bands={
        32: ("128x32x256B_by2_swapped", "64x16x256B_by1_swapped"),
        256: (
            "128x128x128B_by2_elastic_swapped",
            "192x128x128B_by3_elastic",
            "192x128x128B_by3_elastic_swapped",
            "64x16x256B_by1_swapped",
            "64x64x256B_by1",
        ),
        None: (
            "128x128x128B_by2_elastic_swapped",
            "128x256x128B_by2",
            "192x128x128B_by3_elastic",
            "192x128x128B_by3_elastic_swapped",
            "64x64x256B_by1",
        ),
    },
    small_weights={},
)
BLOCK_SCALED = Table(
    costs={
        "128x128x128B_by2": Cost(368_000, 46_000, 308_000, 8_374_000),
        "192x128x128B_by3": Cost(392_000, 131_000, 1_256_000, 8_539_000),
        "64x128x128B_by1": Cost(205_000, 26_000, 770_000, 9_179_000),
        "64x64x128B_by1": Cost(168_000, 13_000, 341_000, 8_109_000),
    },
    bands={None: ("128x128x128B_by2", "192x128x128B_by3", "64x128x128B_by1", "64x64x128B_by1")},
    small_weights={},
)
GATHERED = Table(
    costs={
        "128x128x128B_joined": Cost(249_000, 112_000, 2_339_000, 8_333_000),
        "128x192x128B_joined": Cost(430_000, 88_000, 2_753_000, 8_511_000),
        "128x64x128B_joined": Cost(179_000, 70_000, 758_000, 7_646_000),
        "192x128x128B_by3": Cost(376_000, 141_000, 1_726_000, 9_124_000),
        "64x128x128B_by1": Cost(144_000, 69_000, 637_000, 7_842_000),
        "64x32x128B_by1": Cost(141_000, 13_000, 400_000, 6_973_000),
        "64x64x128B_by1": Cost(148_000, 17_000, 559_000, 7_345_000),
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
